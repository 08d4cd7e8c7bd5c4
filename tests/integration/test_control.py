"""Cancel, deadline, retry, priority and idempotency."""

import asyncio
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.rows import assert_doubled, numbered
from tests.waiting import eventually
from tritonq import DeadlineExceeded, IdempotencyConflict, JobCanceled, JobNotFound


def canceled_calls(journal):
    return [call for call in journal.calls() if call.get("canceled")]


def test_cancel_stops_a_queued_job_and_spares_its_neighbour(site, journal):
    client = site.client()
    canceled, kept = client.submit_many(
        "double", [numbered(1, 1), numbered(1, 2)], parameters=journal.parameters()
    )
    assert canceled.cancel().state == canceled.cancel().state == "canceled"
    site.worker()
    assert kept.wait(30).state == kept.cancel().state == "succeeded"
    assert journal.rows() == [2]
    with pytest.raises(JobCanceled):
        canceled.result()


def test_cancel_reaches_the_calls_in_flight(client, journal):
    job = client.submit("puppet", numbered(1), parameters=journal.parameters(sleep=3600))
    eventually(journal.calls)
    job.cancel()
    eventually(lambda: canceled_calls(journal))


def test_a_waiter_learns_of_a_delete(site):
    job = site.client().submit("double", numbered(1))
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(job.wait, 30)
        job.delete()
        assert isinstance(waiting.exception(), JobNotFound)


def test_a_deadline_ends_a_job_and_no_chunk_is_sent_late(site, journal):
    client = site.client()
    unserved = client.submit("double", numbered(1, -7), deadline=0.05, parameters=journal.parameters())
    with pytest.raises(DeadlineExceeded, match=r"0\.05 s; no worker"):
        unserved.result()
    site.worker()
    job = client.submit("puppet", numbered(80_000), deadline=1.5, parameters=journal.parameters(sleep=0.01))
    status = job.wait(30)
    assert (status.state, status.error.code) == ("timed_out", "deadline_exceeded")
    eventually(lambda: site.lasting_keys() == [])
    calls = len(journal.calls())
    client.infer("puppet", numbered(16))  # Whatever Triton had queued is through after this.
    assert -7 not in journal.rows()
    assert len(journal.calls()) <= calls + 2
    assert 0 < status.rows_done == job.status().rows_done


def test_infer_leaves_no_orphan(site):
    client = site.client()
    with pytest.raises(DeadlineExceeded):
        client.infer("double", numbered(1), timeout=0.05)
    assert 0 < site.raw().ttl(site.key(f"job:{client.jobs()[0].id}")) <= 60

    async def give_up():
        async with site.async_client() as impatient:
            waiting = asyncio.ensure_future(impatient.infer("double", numbered(1)))
            await asyncio.to_thread(eventually, lambda: client.jobs(state="queued"))
            waiting.cancel()
            await asyncio.wait([waiting])

    asyncio.run(give_up())
    with ThreadPoolExecutor(1) as threads, pytest.raises(KeyboardInterrupt):
        main = threading.main_thread().ident
        threads.submit(
            lambda: (
                eventually(lambda: client.jobs(state="queued")) and signal.pthread_kill(main, signal.SIGINT)
            )
        )
        client.infer("double", numbered(1))
    assert [status.state for status in client.jobs()] == ["canceled", "canceled", "timed_out"]


def test_a_partial_result_and_a_retry_of_only_the_rest(client, journal):
    x = numbered(1200, width=384)
    job = client.submit("puppet", x, parameters=journal.parameters(sleep=0.02))
    eventually(lambda: job.status().rows_done)
    done = job.cancel().rows_done
    partial = job.result(partial=True)
    assert 0 < partial.valid.sum() == done < 1200
    np.testing.assert_array_equal(partial["Y"][partial.valid], 2 * x[partial.valid])
    assert np.isnan(partial["Y"][~partial.valid]).all()

    assert job.retry().run == job.retry().run == 2
    assert_doubled(job.result(60), x)
    computed = Counter(journal.rows())
    assert {computed[row] for row in np.flatnonzero(partial.valid)} == {1}
    assert (job.retry().state, job.status().run) == ("succeeded", 2)


def test_a_retry_has_a_new_deadline(site):
    worker = site.worker()
    worker.signal(signal.SIGSTOP)
    job = site.client().submit("double", numbered(1), deadline=2)
    assert job.wait().state == "timed_out"
    worker.signal(signal.SIGCONT)
    job.retry()
    assert_doubled(job.result(30), numbered(1))


def test_priority_overtakes_a_queue(site, journal):
    client = site.client()
    jobs = [
        client.submit("double", numbered(1, value), priority=priority, parameters=journal.parameters(n=n))
        for value, priority in enumerate(["low", "normal", "high"])
        for n in range(5)
    ]
    site.worker("--concurrency=1")
    client.results(jobs, 30)
    assert journal.rows() == [2] * 5 + [1] * 5 + [0] * 5


def test_priority_overtakes_running_work(client):
    options = {"parameters": {"sleep": 0.02}}
    low = [client.submit("puppet", numbered(80_000), priority="low", **options) for _ in range(3)]
    eventually(lambda: low[0].status().rows_done)
    before = sum(job.status().rows_done for job in low)
    client.infer("puppet", numbered(2400), priority="high", timeout=60, **options)
    assert sum(job.cancel().rows_done for job in low) - before < 1200


@pytest.mark.parametrize("x", [numbered(1), numbered(2000, width=384)], ids=["small", "large"])
def test_an_idempotency_key_gives_one_job(shared, client, journal, x):
    options = {"idempotency_key": f"order {journal.path} *\u00e9", "parameters": journal.parameters()}
    with ThreadPoolExecutor(8) as threads:
        (job_id,) = set(threads.map(lambda _: client.submit("double", x, **options).id, range(8)))
    client.job(job_id).wait(30)
    assert client.submit("double", np.asfortranarray(x), priority="high", **options).id == job_id
    assert len(journal.rows()) == len(x)
    assert not shared.raw().exists(shared.key("uploads"))
    for changed in ({"inputs": x + 1}, {"model": "puppet"}, {"batch_size": 2}):
        with pytest.raises(IdempotencyConflict) as raised:
            client.submit(**{"model": "double", "inputs": x, **options, **changed})
        assert raised.value.job_id == job_id
    client.job(job_id).delete()
    assert client.submit("double", x + 1, **options).id != job_id
