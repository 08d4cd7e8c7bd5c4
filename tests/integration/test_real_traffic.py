"""Triton is kept busy when jobs differ from each other, and when models are slow."""

import json

import numpy as np
import pytest

from tests.models import add_model, puppet
from tests.rows import assert_doubled, numbered
from tests.waiting import eventually
from tritonq import JobFailed


def stored_tasks(site):
    raw = site.raw()
    return [json.loads(raw.get(key)) for key in raw.scan_iter(site.key("task:*"))]


@pytest.fixture
def known(site):
    """A site whose worker has just stopped, so that clients still go by what it could run."""
    site.worker().stop()
    return site


def test_jobs_with_their_own_parameters_share_a_task_and_get_their_own_answers(known, journal):
    client, widths = known.client(), [1, 2, 3] * 10
    jobs = [
        client.submit("batcher", numbered(1, n), parameters=journal.parameters(widen=width))
        for n, width in enumerate(widths)
    ]
    refused = client.submit("batcher", numbered(1, 99), parameters={"most_rows": 0})
    (task,) = stored_tasks(known)
    assert task["format"] == 2  # A worker that knows only format 1 would give them all the same parameters.

    known.worker(share_requests=True, backoff_base=0.01)
    for n, (result, width) in enumerate(zip(client.results(jobs, 60), widths, strict=True)):
        assert_doubled(result, numbered(1, n, width=2 * width))
    with pytest.raises(JobFailed, match="out of memory"):
        refused.result(60)
    sizes = [len(call["rows"]) for call in journal.calls()]
    assert sorted(size for size in sizes if size > 1) == [2, 2, 2, 8, 8, 8]  # Single rows are probes.


def test_jobs_with_the_same_parameters_keep_format_1(known):
    for n in range(3):
        known.client().submit("batcher", numbered(1, n), parameters={"widen": 2})
    assert [task["format"] for task in stored_tasks(known)] == [1]


def test_retried_jobs_take_as_few_requests_as_fresh_ones(site, journal):
    client = site.client()
    jobs = client.submit_many("double", [numbered(1, n) for n in range(640)], parameters=journal.parameters())
    for job in jobs:
        job.cancel()
    for job in jobs:
        job.retry()
    site.worker(share_requests=True)
    assert np.concatenate([result["Y"] for result in client.results(jobs, 60)]).tolist() == (
        (2 * numbered(640)).tolist()
    )
    assert len(journal.calls()) <= 12
    assert sorted(journal.rows()) == list(range(640))


def test_one_row_requests_fill_tritons_dynamic_batches(client, journal):
    def fullest_batch():
        jobs = [
            client.submit("batcher", numbered(1, n), parameters=journal.parameters(n=n)) for n in range(48)
        ]
        client.results(jobs, 60)
        return max(call["requests"] for call in journal.calls())

    eventually(lambda: fullest_batch() == 8)


def test_hundreds_of_generations_run_at_once(site):
    decoupled = puppet(1, "model_transaction_policy { decoupled: true }")[1]
    add_model(site.repository, "parallel", ("parallel.py", decoupled))
    site.own_triton()
    site.worker()
    client = site.client()

    def most_at_once():
        held = {"seconds": 15, "enough": 256}  # A busy machine takes many seconds to start them all.
        jobs = [client.submit("parallel", numbered(1), parameters={"seed": n} | held) for n in range(300)]
        return max(result.responses[0][-1]["Y"].item() for result in client.results(jobs, 90))

    eventually(lambda: most_at_once() >= 256, timeout=90)


def test_a_slow_model_gets_many_calls_only_if_it_runs_them_at_once(site):
    add_model(site.repository, "parallel", ("parallel.py", puppet(1)[1]))
    site.own_triton("double")
    site.worker()
    client = site.client()
    eventually(lambda: client.infer("parallel", numbered(400), timeout=60)["Y"].max() >= 48, timeout=90)

    def permits_after_serial_calls():
        rows = numbered(64 * 12)
        assert_doubled(client.infer("double", rows, parameters={"sleep": 0.2}, timeout=60), rows)
        return int(site.raw().get(site.key("limit:double")) or 0)

    # A worker that is short of CPU leaves Triton's queue empty, and so tries more permits for a moment.
    eventually(lambda: permits_after_serial_calls() <= 3, timeout=60)


def test_calls_that_wait_for_a_slow_model_leave_the_slots_to_other_models(site):
    site.worker("--concurrency=2")
    client = site.client()
    for _ in range(5):
        waiting = client.submit("puppet", numbered(1), parameters={"sleep": 3600})
        eventually(lambda job=waiting: job.status().state == "running")
    assert_doubled(client.infer("double", numbered(1), timeout=30), numbered(1))

    behind = client.submit("puppet", numbered(1))
    eventually(lambda: "waiting for the model's capacity" in str(behind.status().detail))
    assert waiting.status().detail is None
    for status in client.jobs(state="running"):
        client.job(status.id).cancel()
    assert_doubled(behind.result(30), numbered(1))


def test_a_job_says_when_it_waits_for_a_worker_slot(site):
    site.worker("--pool=prefork", "--concurrency=1")
    client = site.client()
    slow = client.submit("puppet", numbered(1), parameters={"sleep": 3600})
    eventually(lambda: slow.status().state == "running")
    behind = client.submit("double", numbered(1))
    eventually(lambda: "waiting for a worker slot" in str(behind.status().detail))
    slow.cancel()
    assert_doubled(behind.result(30), numbered(1))
