"""How work is split, shared and spread."""

import subprocess
import sys

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton_client

from tests.rows import assert_doubled, numbered
from tests.waiting import eventually
from tritonq_workers.devstack import StackError


def tasks_done(worker, job):
    return [line for line in worker.log.read_text().splitlines() if "task done" in line and job.id in line]


@pytest.mark.parametrize("pool", ["threads", "prefork"])
def test_two_workers_share_a_large_job_and_match_the_direct_answer(site, triton, pool):
    workers = site.workers(2, f"--pool={pool}", "--concurrency=2")
    x = np.random.default_rng(0).standard_normal((10_000, 384), np.float32)
    job = site.client().submit("double", x, parameters={"sleep": 0.005})
    with triton_client.InferenceServerClient(triton.url) as direct:
        chunks = [x[start : start + 64] for start in range(0, len(x), 64)]
        inputs = [
            triton_client.InferInput("X", chunk.shape, "FP32").set_data_from_numpy(chunk) for chunk in chunks
        ]
        expected = np.concatenate([direct.infer("double", [each]).as_numpy("Y") for each in inputs])
    np.testing.assert_array_equal(job.result(60)["Y"], expected, strict=True)
    for worker in workers:
        assert len(psutil.Process(worker.pid).children()) == (2 if pool == "prefork" else 0)
        eventually(
            lambda worker=worker: [line for line in tasks_done(worker, job) if "'rows': 0" not in line]
        )


def test_chunks_keep_to_the_batch_size_and_the_byte_limit(site, journal):
    site.worker(max_chunk_bytes=4000)
    for x, options, sizes in [
        (numbered(150), {}, [22, 64, 64]),
        (numbered(150), {"batch_size": 1000}, [22, 64, 64]),
        (numbered(25), {"batch_size": 10}, [5, 10, 10]),
        (numbered(25, width=100), {}, [5, 10, 10]),
        (numbered(2, width=2000), {}, [1, 1]),
    ]:
        journal.path.unlink(missing_ok=True)
        assert_doubled(site.client().infer("double", x, parameters=journal.parameters(), **options), x)
        assert sorted(len(call["rows"]) for call in journal.calls()) == sizes


def test_a_top_level_batch_size_splits_no_model_that_takes_its_input_whole(site, journal):
    site.worker(batch_size=2)
    for model in ("whole", "double"):
        site.client().infer(model, numbered(4), parameters=journal.parameters())
    assert [len(call["rows"]) for call in journal.calls()] == [4, 2, 2]


def test_small_jobs_share_a_task_and_its_chunks(site, journal):
    client = site.client()
    jobs = [client.submit("double", numbered(1, n), parameters=journal.parameters()) for n in range(100)]
    other = client.submit("double", numbered(1), parameters={"widen": 2})
    assert site.raw().llen(site.key("celery:default:6")) == 2
    site.worker(share_requests=True)
    for n, result in enumerate(client.results(jobs, 30)):
        assert_doubled(result, numbered(1, n))
    assert sorted(len(call["rows"]) for call in journal.calls()) == [36, 64]
    assert other.result(30)["Y"].shape == (1, 4)


def test_slow_small_jobs_are_committed_as_they_finish(site):
    client = site.client()
    jobs = client.submit_many("puppet", [numbered(8)] * 100, parameters={"sleep": 0.2})
    site.worker()
    jobs[0].wait(30)
    assert not jobs[-1].status().state.final
    for job in jobs:
        job.cancel()


def test_chunks_in_flight_are_limited_across_workers(site, journal):
    site.workers(2, max_in_flight=3)
    raw, client, most = site.raw(), site.client(), 0
    options = {"parameters": journal.parameters(sleep=0.02)}
    jobs = [client.submit("puppet", numbered(rows), **options) for rows in (300, 300, 100, 1, 1)]
    while not all(job.status().state.final for job in jobs):
        most = max(most, sum(int(each.split()[1]) for each in raw.hvals(site.key("permits:puppet"))))
    assert 2 <= most <= 3
    assert len(journal.rows()) == 702


def test_one_permit_means_one_call_at_a_time_on_two_instances(site, journal):
    site.workers(2, max_in_flight=1)
    client = site.client()
    jobs = [
        client.submit("puppet", numbered(rows), parameters=journal.parameters(sleep=0.02))
        for rows in (300, 9)
    ]
    client.results(jobs, 60)
    assert np.diff(sorted(call["at"] for call in journal.calls())).min() >= 0.02


def test_a_small_job_gets_past_a_large_one(client):
    large = client.submit("puppet", numbered(100_000), parameters={"sleep": 0.05})
    eventually(lambda: large.status().rows_done)
    assert_doubled(client.infer("puppet", numbered(1), timeout=30), numbered(1))
    assert large.cancel().rows_done < 100_000


def test_a_worker_with_one_slot_goes_on_from_task_to_task(site):
    client = site.client()
    jobs = [client.submit("double", numbered(1), batch_size=n + 1) for n in range(150)]
    site.worker("--concurrency=1")
    assert len(client.results(jobs, 60)) == 150  # Celery alone would idle for a second after each.


@pytest.mark.parametrize("pool", ["solo", "gevent"])
def test_an_unsupported_pool_is_refused_at_start(site, pool):
    with pytest.raises(StackError, match=f"{pool} pool is not supported"):
        site.worker(f"--pool={pool}")


def test_celerys_own_command_runs_a_worker(site):
    command = [sys.executable, "-m", "celery", "-A", "tritonq_workers", "worker", "--without-mingle"]
    with subprocess.Popen(command, env=site.environ()) as worker:
        try:
            assert_doubled(site.client().infer("double", numbered(3), timeout=60), numbered(3))
        finally:
            worker.terminate()
