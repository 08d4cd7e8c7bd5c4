"""Workers and producers that die, freeze or leave, and messages that vanish or double."""

import os
import signal
import subprocess
import sys
import threading
from collections import Counter

import psutil
import pytest

from tests.by_hand import claim, ended_jobs
from tests.rows import assert_doubled, numbered
from tests.waiting import eventually
from tritonq.core.record import JobSpan
from tritonq.store.leases import EncodedPiece, LeaseLost, sweep
from tritonq.store.payloads import RedisPayloads

QUICK = {"lease_seconds": 1}


def kill_children(worker):
    for child in psutil.Process(worker.pid).children():
        child.kill()


def running_job(site, journal, rows=400):
    job = site.client().submit("puppet", numbered(rows), parameters=journal.parameters(sleep=0.05))
    eventually(lambda: job.status().rows_done)
    return job


@pytest.mark.parametrize(
    ("pool", "harm", "settings"),
    [
        ("threads", lambda worker: worker.kill(), {}),
        ("prefork", kill_children, QUICK),
        ("threads", lambda worker: worker.signal(signal.SIGSTOP), QUICK),
    ],
    ids=["killed, with default settings", "children killed", "frozen"],
)
def test_another_worker_resumes_and_committed_rows_are_not_computed_again(
    site, journal, pool, harm, settings
):
    worker = site.worker(f"--pool={pool}", "--concurrency=2", **settings)
    job = running_job(site, journal)
    harm(worker)
    committed = job.result(timeout=0, partial=True).valid.nonzero()[0]
    assert 0 < len(committed) < 400
    if pool == "threads":
        site.worker(**settings)
    assert_doubled(job.result(60), numbered(400))
    computed = Counter(journal.rows())
    assert {computed[row] for row in committed} == {1}

    if worker.running and pool == "threads":
        worker.stop()  # It wakes up, and winds its tasks down.
        assert job.status().rows_done == site.client().stats().models["puppet"].total.rows == 400


def test_a_late_worker_can_commit_nothing(site):
    client, raw = site.client(), site.raw()
    job = client.submit("double", numbered(1))

    late = claim(site, client, seconds=0.05, of=job)
    eventually(lambda: raw.zscore(site.key("leases"), late.task_id) < raw.time()[0] * 1000)
    assert ended_jobs(late) == set()  # Overdue, but nobody has taken it.
    eventually(lambda: sweep(client._service.redis)[0])
    claim(site, client, of=job)
    for data in (b"small", b"large" * 100_000):
        with pytest.raises(LeaseLost):
            late.commit([EncodedPiece(JobSpan(job.id, 1, 0, 1), data, (), complete=True)], 0)
    late.fail({job.id: 1}, "model_error", "too late")
    late.finish()
    assert (job.status().state, job.status().rows_done) == ("queued", 0)
    assert not raw.exists(site.key(f"output:{job.id}"), site.key(f"result:{job.id}"))


def test_a_chunk_longer_than_the_lease_runs_once(site, journal):
    site.worker(**QUICK)
    assert_doubled(
        site.client().infer("puppet", numbered(1), parameters=journal.parameters(sleep=5)), numbered(1)
    )
    assert len(journal.calls()) == 1


def test_lost_and_doubled_messages_change_nothing(site, journal):
    client, raw, queue = site.client(), site.raw(), site.key("celery:default:6")
    jobs = [client.submit("double", numbered(1, n), parameters=journal.parameters(n=n)) for n in range(3)]
    doubled, _, _ = raw.lrange(queue, 0, -1)
    raw.delete(queue)
    raw.lpush(queue, doubled, doubled, doubled)
    site.worker()
    for n, result in enumerate(client.results(jobs, 60)):
        assert_doubled(result, numbered(1, n))
    assert sorted(journal.rows()) == [0, 1, 2]


def test_a_task_that_merely_waits_is_not_sent_again(site):
    client, raw = site.client(), site.raw()
    client.submit("double", numbered(1))
    (waiting,) = raw.lrange(site.key("celery:default:6"), 0, -1)
    client.submit("double", numbered(1), priority="low")
    raw.delete(site.key("celery:default:9"))
    eventually(lambda: sweep(client._service.redis)[1])  # By now the lost one has been noticed.
    assert raw.lrange(site.key("celery:default:6"), 0, -1) == [waiting]
    assert raw.llen(site.key("celery:default")) == 1


def test_a_producer_killed_in_mid_submit_leaves_nothing_for_good(site):
    code = "import numpy, tritonq; tritonq.Client().submit('double', numpy.broadcast_to(1.0, (5 << 20, 128)))"
    raw = site.raw()
    with subprocess.Popen([sys.executable, "-c", code], env=site.environ()) as producer:
        try:
            eventually(
                lambda: any(raw.hlen(key) > 2 for key in raw.scan_iter(site.key("input:*"))), every=0.001
            )
        finally:
            producer.kill()
    assert site.client().jobs() == []
    assert site.lasting_keys() == []


def test_a_block_that_arrives_after_its_submit_neither_expires_a_job_nor_lasts(site):
    client, raw = site.client(), site.raw()
    job = client.submit("double", numbered(100, width=384))
    key = site.key(f"input:{job.id}")
    late = [(0, [raw.hget(key, 0)])]
    RedisPayloads(client._service.redis).write_input(job.id, late)
    assert raw.ttl(key) == -1
    job.delete()
    RedisPayloads(client._service.redis).write_input(job.id, late)
    assert raw.ttl(key) > 0


def test_a_job_that_kills_its_workers_fails_alone(site, journal):
    client, done = site.client(), threading.Event()
    parameters = journal.parameters(sleep=0.3)
    jobs = client.submit_many("puppet", [numbered(1, n) for n in (1, 666, 3)], parameters=parameters)
    worker = site.worker("--pool=prefork", "--concurrency=2", **QUICK)

    def kill_whoever_sends_it():
        killed = 0
        while not done.wait(0.005):
            if journal.rows().count(666) > killed:
                killed += 1
                kill_children(worker)

    killer = threading.Thread(target=kill_whoever_sends_it)
    killer.start()
    try:
        first, poisoned, third = (job.wait(90) for job in jobs)
    finally:
        done.set()
        killer.join()
    assert (first.state, poisoned.error.code, third.state) == ("succeeded", "worker_lost", "succeeded")
    assert journal.rows().count(666) <= 4


@pytest.mark.parametrize("pool", ["threads", "prefork"])
def test_sigterm_commits_and_hands_back_at_once(site, journal, pool):
    worker = site.worker(f"--pool={pool}", "--concurrency=4", lease_seconds=3600)
    job = running_job(site, journal, rows=600)
    endless = site.client().submit("double", numbered(1), parameters=journal.parameters(sleep=3600, n=1))
    eventually(lambda: endless.status().state == "running")
    os.kill(worker.pid, signal.SIGTERM)
    eventually(lambda: not worker.running)
    assert site.raw().zcard(site.key("leases")) == 0
    assert 0 < job.status().rows_done < 600
    endless.cancel()
    site.worker()
    assert_doubled(job.result(60), numbered(600))
