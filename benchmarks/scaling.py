"""tritonq against itself: more replicas, a busy model, more rows, a longer backlog, other pools."""

import time

import numpy as np

from benchmarks.measuring import Figure, check, race, ratios, seconds
from benchmarks.rig import BATCH, rows
from benchmarks.throughput import LARGE_ROWS, real_texts

_CHUNKS_A_SECOND = 50


def replicas(rig):
    work, x = "A model that sleeps 20 ms, 400 chunks", rows(400 * BATCH, 4)
    urls = [rig.triton("sleepy") for _ in range(4)]
    clients = {count: rig.queue(*urls[:count]).client for count in (1, 2, 4)}
    contenders = {
        count: (lambda c=client: c.submit("sleepy", x).result()["Y"]) for count, client in clients.items()
    }
    times = race(contenders, 2 * x, min(3, rig.rounds))
    return [
        Figure(work, "1 replica", [len(x) / each for each in times[1]], "rows/s"),
        Figure(work, "2 replicas / 1", ratios(times[1], times[2]), "x"),
        Figure(work, "4 replicas / 1", ratios(times[1], times[4]), "x", at_least=3.4, aim=3.9),
    ]


def small_behind_large(rig):
    work = "One-row jobs while a large job runs"
    x = rows(60 * _CHUNKS_A_SECOND * BATCH, 4)
    sleepy = _overtaking(rig.queue(rig.triton("sleepy")).client, "sleepy", x)
    texts = _overtaking(rig.queue(rig.triton("minilm")).client, "minilm", np.concatenate([real_texts()] * 5))
    return [
        Figure(work, "20 ms model, p95", [sleepy[0]], "s", at_most=1, aim=0.25, note=sleepy[1]),
        Figure(work, "MiniLM, p95", [texts[0]], "s", note=texts[1]),
    ]


def _overtaking(client, model, x):
    started, large, taken, answers = time.perf_counter(), client.submit(model, x), [], []
    while not large.status().state.final:
        time.sleep(0.2)
        asked = time.perf_counter()
        (answer,) = client.submit(model, x[len(taken) :][:1]).result().values()
        taken.append(time.perf_counter() - asked)
        answers.append(answer)
    (whole,) = large.result().values()
    check(answers, whole[: len(answers)], atol=1e-4)
    return np.percentile(taken, 95), f"{len(taken)} jobs in {time.perf_counter() - started:.0f} s"


def growth(rig):
    work, queue = "Ten times the work", rig.queue()
    client, row_costs = queue.client, []
    for _ in range(min(3, rig.rounds)):
        costs = []
        for x in (rows(LARGE_ROWS), rows(10 * LARGE_ROWS)):
            costs.append(seconds(lambda x=x: client.submit("double", x).result()["Y"], 2 * x) / len(x))
            queue.empty()
        row_costs.append(costs[1] / costs[0])

    # With no workers, a backlog stays as it is. The two are measured in turns, on a Redis each.
    backlogs = [_backlog(rig, jobs) for jobs in (10_000, 100_000)]
    submits, polls = [], []
    for _ in range(rig.rounds):
        (short_submit, short_poll), (long_submit, long_poll) = map(_submit_and_poll, backlogs)
        submits.append(long_submit / short_submit)
        polls.append(long_poll / short_poll)
    return [
        Figure(work, "cost of a row, 655,360 / 65,536 rows", row_costs, "x", at_most=1.3),
        Figure(work, "cost of a submit, 100,000 / 10,000 jobs waiting", submits, "x", at_most=1.3),
        Figure(work, "cost of a poll, 100,000 / 10,000 jobs waiting", polls, "x", at_most=1.3),
    ]


def _backlog(rig, jobs):
    queue = rig.queue()
    queue.worker.stop()
    return queue.client, queue.client.submit_many("double", [rows(1)] * jobs)


def _submit_and_poll(backlog, count=500):
    (client, jobs), x = backlog, rows(1)
    started = time.perf_counter()
    added = [client.submit("double", x) for _ in range(count)]
    submitted = time.perf_counter()
    assert all(job.status().state == "queued" for job in jobs[:: len(jobs) // count])
    polled = time.perf_counter()
    for job in added:
        job.delete()
    return submitted - started, polled - submitted


def pools(rig):
    """What the default pool was chosen by."""
    x, figures = rows(LARGE_ROWS), []
    small = [x[row : row + 1] for row in range(2000)]
    for pool, slots in (("threads", 2), ("threads", 8), ("threads", 16), ("prefork", 2), ("prefork", 4)):
        queue = rig.queue(args=[f"--pool={pool}", f"--concurrency={slots}"])
        client, name = queue.client, f"{pool} {slots}"
        large = race(
            {name: lambda c=client: c.submit("double", x).result()["Y"]}, 2 * x, rig.rounds, queue.empty
        )
        each = {
            name: lambda c=client: [job.result()["Y"] for job in [c.submit("double", one) for one in small]]
        }
        many = race(each, 2 * x[: len(small)], rig.rounds)
        figures.append(Figure("Pools, one large job", name, [len(x) / t for t in large[name]], "rows/s"))
        figures.append(Figure("Pools, one-row jobs", name, [len(small) / t for t in many[name]], "jobs/s"))
        queue.worker.stop()
    return sorted(figures, key=lambda figure: figure.work)
