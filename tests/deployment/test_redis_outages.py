"""Workers and waiting clients live through a restart of Redis, and through failovers."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from tests.deployment.redises import ROOT, Replicated
from tests.waiting import eventually
from tritonq import StoreUnavailable

ROWS = np.arange(400, dtype=np.float32).reshape(-1, 1)


@contextmanager
def jobs_under_way(site, **settings):
    """A job is half done and two clients wait for it. Afterwards they have it, and a new job runs too."""
    client = site.client(redis_patience=120, **settings)
    job = client.submit("double", ROWS, batch_size=8, parameters={"sleep": 0.03})

    connected = threading.Event()

    async def wait():
        async with site.async_client(redis_patience=120) as other:
            await other.job(job.id).status()
            connected.set()
            return await other.job(job.id).result(timeout=120)

    with ThreadPoolExecutor() as pool:
        waiters = [pool.submit(job.result, timeout=120), pool.submit(asyncio.run, wait())]
        eventually(lambda: connected.is_set() and job.status().rows_done)
        yield
        for waiter in waiters:
            assert np.array_equal(waiter.result()["Y"], 2 * ROWS)
    assert site.client().infer("double", [[4.0]], timeout=120)["Y"] == [[8.0]]


def test_a_killed_redis_comes_back_with_every_job(site):
    server = site.own_redis(ROOT / "configs/redis.conf", persistent=True)
    worker = site.worker()
    with jobs_under_way(site):
        server.kill()
        eventually(lambda: "Connection to broker lost" in worker.log.read_text())
        server.start()
    assert worker.running
    assert "Traceback" not in worker.log.read_text()


def test_a_planned_failover_and_then_a_killed_primary(site, pems, run):
    redises = Replicated(site, pems)
    worker = site.worker(lease_seconds=2)
    assert run(site.env(wait_for_replicas=1), "doctor").code == 0

    with jobs_under_way(site, wait_for_replicas=1), redises.link(redises.sentinels[0]) as sentinel:
        sentinel.execute_command("SENTINEL FAILOVER", "jobs")
        eventually(lambda: redises.named_primary() == redises.replica.port)
    assert "the Sentinels name a new primary" in worker.log.read_text()
    redises.await_replica(redises.replica)

    with jobs_under_way(site, wait_for_replicas=1):
        redises.sentinels[0].kill()
        redises.replica.kill()
    assert redises.named_primary() == redises.primary.port
    assert worker.running
    assert "hunter" not in worker.log.read_text()


def test_submit_waits_for_a_replica_and_says_when_none_confirms(site):
    primary = site.own_redis("--repl-diskless-sync-delay", 0)
    client, raw = site.client(wait_for_replicas=1), site.raw()
    replica = site.own_redis("--replicaof", "127.0.0.1", primary.port)
    eventually(lambda: raw.set("marker", 1) and raw.wait(1, 100))

    job = client.submit("double", ROWS)
    assert site.raw().exists(site.key(f"job:{job.id}"))

    replica.signal(signal.SIGSTOP)
    with pytest.raises(StoreUnavailable, match="0 of 1 Redis replicas") as caught:
        client.submit("double", ROWS, idempotency_key="second")
    replica.signal(signal.SIGCONT)
    assert client.submit("double", ROWS, idempotency_key="second").id == caught.value.job_id
