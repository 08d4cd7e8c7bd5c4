"""Callers that are interrupted, canceled or closed in the middle of a call."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rows import assert_doubled, numbered
from tests.waiting import eventually
from tritonq import StoreUnavailable
from tritonq.store import connection

RAISING_HANDLER = """
import random, signal, tritonq

class Interrupt(BaseException):
    pass

def interrupt(*_):
    raise Interrupt

client = tritonq.Client()
redis, job = client._service.redis, client.submit("double", [[1.0]])
job.status()

def send_numbers():
    redis.execute("HMGET", redis.key("nothing"), *range(100))

def get_an_error():
    try:
        redis.execute("HGET", redis.key("job", job.id), 1)
    except tritonq.StoreUnavailable:
        pass

signal.signal(signal.SIGALRM, interrupt)
random.seed(1)
for call in (send_numbers, get_an_error, job.status) * 1000:
    assert redis.execute("ECHO", "ours") == b"ours"
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 2e-4), 0)
        for _ in range(20):
            call()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except Interrupt:
        pass
print(redis._pool.get().places.qsize())
"""


def test_a_signal_handler_that_raises_crashes_nothing_and_leaks_no_connection(site):
    printed = subprocess.check_output([sys.executable, "-c", RAISING_HANDLER], env=site.environ(), timeout=90)
    assert int(printed) == connection._POOL_SIZE


def test_an_interrupted_infer_leaves_a_job_with_a_key_to_its_other_callers(site):
    client, x = site.client(), numbered(1)
    job = client.submit("double", x, idempotency_key="shared")

    async def give_up():
        async with site.async_client() as impatient:
            waiting = asyncio.ensure_future(impatient.infer("double", x, idempotency_key="shared"))
            await asyncio.to_thread(eventually, lambda: impatient._service._events.get()._watches)
            waiting.cancel()
            await asyncio.wait([waiting])

    asyncio.run(give_up())
    with ThreadPoolExecutor(1) as threads, pytest.raises(KeyboardInterrupt):
        main, watches = threading.main_thread().ident, client._service._events.get()._watches
        threads.submit(lambda: eventually(lambda: watches) and signal.pthread_kill(main, signal.SIGINT))
        client.infer("double", x, idempotency_key="shared")
    assert job.status().state == "queued"
    site.worker()
    assert_doubled(job.result(30), x)


def test_an_infer_that_is_interrupted_before_it_learns_its_id_leaves_no_orphan(site):
    client, raw = site.client(wait_for_replicas=1), site.raw()  # With no replica, the reply takes seconds.
    with ThreadPoolExecutor(1) as threads, pytest.raises(KeyboardInterrupt):
        main, queued = threading.main_thread().ident, site.key("jobs:queued")
        threads.submit(
            lambda: eventually(lambda: raw.exists(queued)) and signal.pthread_kill(main, signal.SIGINT)
        )
        client.infer("double", numbered(1))
    assert [status.state for status in client.jobs()] == ["canceled"]


@pytest.mark.parametrize("submitted", [1, 101], ids=["while they submit", "while they wait"])
def test_closing_an_async_client_ends_its_calls_and_cancels_their_jobs(site, submitted):
    client = site.client()
    kept = client.submit("kept", numbered(1))

    async def close_under_calls():
        closing = site.async_client()
        calls = [closing.job(kept.id).result(), anext(closing.job(kept.id).stream())]
        calls += [closing.infer("kept", numbered(1), idempotency_key="key")]
        calls += [closing.infer("double", numbered(1, n)) for n in range(100)]
        running = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.to_thread(eventually, lambda: len(client.jobs(limit=200)) > submitted, every=0)
        await closing.close()
        states = {(status.model, status.state) for status in client.jobs(limit=200)}
        errors = await asyncio.wait_for(running, 30)
        async with closing:
            assert (await closing.job(kept.id).status()).state == "queued"
        return states, errors

    states, errors = asyncio.run(close_under_calls())
    assert states == {("kept", "queued"), ("double", "canceled")}
    assert {(type(error), "client was closed" in str(error)) for error in errors} == {
        (StoreUnavailable, True)
    }
