"""Tenants that share one model."""

import json
import time
from functools import partial

import numpy as np

from benchmarks.measuring import Figure, race, ratios
from benchmarks.rig import WIDTH, rows

BACKLOG, FEW, TENANTS = 100_000, 10, 1000
WEIGHTS, SETTLE_SECONDS, SHARE_SECONDS = {"gold": 3, "bronze": 1}, 1, 10


def _one_row_jobs(client, model, x, tenant):
    return client.submit_many(model, list(x[:, None]), tenant=tenant)


def _answers(client, jobs):
    return [result["Y"] for result in client.results(jobs)]


def _warm_queue(rig, model, width, **settings):
    """A model's first requests are not shared, and its permits are still being learned."""
    queue = rig.queue(rig.double if model == "double" else rig.triton(model), **settings)
    _answers(queue.client, _one_row_jobs(queue.client, model, rows(2000, width), None))
    return queue


def behind_a_backlog(rig):
    work, x = f"{FEW} one-row jobs behind another tenant's {BACKLOG:,}, on a 20 ms model", rows(FEW, 4)
    client = _warm_queue(rig, "sleepy", 4).client

    def few():
        return _answers(client, _one_row_jobs(client, "sleepy", x, "light"))

    def at_odd_moments(rounds):
        pauses = iter(np.random.default_rng(0).uniform(0.05, 0.3, rounds))
        return race({"few": few}, 2 * x, rounds, lambda: time.sleep(next(pauses)))["few"]

    alone = at_odd_moments(rig.rounds)
    last = _one_row_jobs(client, "sleepy", rows(BACKLOG, 4), "heavy")[-1]
    behind = at_odd_moments(3 * rig.rounds)
    assert last.status().state == "queued", "the backlog has run out"
    return [
        Figure(work, "time to their results", behind, "s", at_most=1, aim=0.25),
        Figure(work, "the same with no backlog", alone, "s"),
    ]


def weights(rig):
    work = "Two tenants with weights of 3 and 1, on a 20 ms model"
    tables = json.dumps({name: {"weight": weight} for name, weight in WEIGHTS.items()})
    client = _warm_queue(rig, "sleepy", 4, tenants=tables).client
    submit = {
        "one large job": lambda x, tenant: client.submit("sleepy", x, tenant=tenant),
        "one-row jobs": partial(_one_row_jobs, client, "sleepy"),
    }

    def rows_done():
        tenants = client.stats().tenants
        assert all(tenants[name].backlog_rows for name in WEIGHTS), "a backlog has run out"
        return np.array([tenants[name].total.rows for name in WEIGHTS])

    figures, (large, small) = [], submit
    for kinds in ((small, small), (large, small), (small, large)):
        client.pause("sleepy")
        for (tenant, weight), kind in zip(WEIGHTS.items(), kinds, strict=True):
            submit[kind](rows(1000 * weight * (SETTLE_SECONDS + SHARE_SECONDS), 4), tenant)
        client.resume("sleepy")
        time.sleep(SETTLE_SECONDS)
        before = rows_done()
        time.sleep(SHARE_SECONDS)
        gold, bronze = (rows_done() - before).tolist()
        client.cancel_many(model="sleepy")
        note = f"{gold / bronze:.2f} to 1, at {(gold + bronze) / SHARE_SECONDS:,.0f} rows/s"
        error = 100 * abs(gold / bronze / 3 - 1)
        figures.append(Figure(work, f"{' to '.join(kinds)}, off by", [error], "%", at_most=10, note=note))
    return figures


def _rounds_of_many(client, model, x, backlog, rounds):
    """Returns the seconds in all and the seconds after the last submit, by the number of tenants."""

    def run(tenants):
        if backlog:
            client.pause(model)
        jobs = [client.submit(model, row, tenant=f"user-{n % tenants}") for n, row in enumerate(x[:, None])]
        submitted_at = time.perf_counter()
        client.resume(model)
        answers = _answers(client, jobs)
        draining[tenants].append(time.perf_counter() - submitted_at)
        return answers

    draining = {1: [], TENANTS: []}
    return race({count: partial(run, count) for count in draining}, 2 * x, rounds), draining


def many_tenants(rig):
    """One tenant makes the same calls as the many. A backlog is submitted while the model is paused."""
    figures = []
    for model, width, name in (("sleepy", 4, "a 20 ms model"), ("double", WIDTH, "the doubling model")):
        work, x = f"{TENANTS:,} tenants with 3 one-row jobs each, on {name}", rows(3 * TENANTS, width)
        measure = partial(_rounds_of_many, _warm_queue(rig, model, width).client, model, x)
        (steady, _), (backlog, draining) = (measure(each, rig.rounds) for each in (False, True))
        for way, times, at_least in (
            ("as they come", steady, 0.8),
            ("as a backlog", backlog, 0.8),
            ("from `resume` on", draining, None),
        ):
            figures += [
                Figure(work, f"{way}, one tenant", [len(x) / each for each in times[1]], "jobs/s"),
                Figure(work, f"{way}, many / one", ratios(times[1], times[TENANTS]), "x", at_least=at_least),
            ]
    return figures
