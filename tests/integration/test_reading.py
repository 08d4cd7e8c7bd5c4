"""`stream` and `result` read through the same code, and must agree when Redis misbehaves."""

import threading
from itertools import pairwise

import numpy as np
import pytest

from tests.by_hand import answer, claim
from tests.rows import numbered
from tritonq import JobCanceled, JobFailed, JobNotFound, Result, StoreUnavailable, WaitTimeout
from tritonq.client import reader, steps
from tritonq.store.payloads import RedisPayloads
from tritonq.store.reads import JobReads, ReadMode

Y = numbered(300, width=1000)


@pytest.fixture(params=["stream", "result"])
def read(request):
    def read(job):
        if request.param == "result":
            return job.result(30)["Y"]
        return np.concatenate([part.outputs["Y"] for part in job.stream(timeout=30)])

    return read


def commit(lease, job, *bounds, run=1):
    lease.commit([answer(job, Y[start:stop], start, run=run) for start, stop in pairwise(bounds)], 0)


def before_fetching(monkeypatch, position, harm):
    """Calls `harm` once, between the script that lists a piece and the command that fetches it."""
    read_piece = RedisPayloads.read_piece

    def harmed(self, job_id, start, stop):
        if start == position:
            monkeypatch.undo()
            harm()
        return read_piece(self, job_id, start, stop)

    monkeypatch.setattr(RedisPayloads, "read_piece", harmed)


def fail_as_full(site, lease, job):
    site.raw().config_set("maxmemory", 1)
    lease.commit([answer(job, Y[200:], 200, grows=True)], 0)
    lease.finish()
    site.raw().config_set("maxmemory", 0)


def test_an_outage_longer_than_redis_patience_is_outlasted(site, monkeypatch, read):
    redis = site.own_redis("--appendfsync", "always", persistent=True)
    client = site.client(redis_patience=0.1)
    job = client.submit("double", numbered(300))
    commit(claim(site, client), job, 0, 100, 200, 300)
    restart = threading.Timer(1, redis.start)
    before_fetching(monkeypatch, 100, lambda: (redis.kill(), restart.start()))
    np.testing.assert_array_equal(read(job), Y)
    restart.join()


def test_output_that_a_failure_has_freed_gives_the_jobs_own_error(site, monkeypatch, read):
    site.own_redis()
    client = site.client()
    job = client.submit("double", numbered(300))
    commit(lease := claim(site, client), job, 0, 100, 200)
    before_fetching(monkeypatch, 100, lambda: fail_as_full(site, lease, job))
    with pytest.raises(JobFailed) as raised:
        read(job)
    assert raised.value.code == "store_full"


def test_rows_that_are_committed_again_in_other_pieces_come_once(site, monkeypatch, read):
    site.own_redis()
    client = site.client()
    job = client.submit("double", numbered(300))
    commit(lease := claim(site, client), job, 0, 100, 200)

    def run_again():
        fail_as_full(site, lease, job)
        job.retry()
        commit(claim(site, client), job, 0, 70, 130, 300, run=2)

    before_fetching(monkeypatch, 100, run_again)
    np.testing.assert_array_equal(read(job), Y)


def test_a_piece_that_is_gone_is_never_a_short_result(site, read):
    client = site.client()
    job = client.submit("double", numbered(300))
    commit(claim(site, client), job, 0, 100, 200, 300)
    site.raw().hdel(site.key(f"output:{job.id}"), "piece:100", "stop:100")
    with pytest.raises(JobFailed, match="output at 100") as raised:
        read(job)
    assert raised.value.code == "data_lost"


def test_a_commit_works_after_redis_has_forgotten_its_script(site, read):
    site.own_redis()
    job = site.client().submit("double", numbered(300))
    commit(lease := claim(site, site.client()), job, 0, 100)
    site.raw().script_flush()
    commit(lease, job, 100, 200, 300)
    np.testing.assert_array_equal(read(job), Y)


@pytest.mark.parametrize(("skip_gaps", "has_more"), [(False, False), (True, True)])
def test_a_read_that_ends_at_a_gap_has_more_only_if_it_skips_gaps(site, skip_gaps, has_more):
    client = site.client()
    job, fills_a_read = client.submit("double", numbered(300)), numbered(100, width=11_000)
    claim(site, client).commit([answer(job, fills_a_read), answer(job, fills_a_read, 200)], 0)
    snapshot = client._service._reads.read({job.id: 0}, ReadMode("always", skip_gaps=skip_gaps))[job.id]
    assert (snapshot.cursor, snapshot.has_more) == (100, has_more)


def test_a_slow_reader_past_its_timeout_still_gets_what_is_ready(site):
    client = site.client()
    job = client.submit("double", numbered(300))
    commit(lease := claim(site, client), job, 0, 100)
    parts = job.stream(timeout=0)
    assert next(parts).stop == 100
    commit(lease, job, 100, 300)
    assert [part.stop for part in parts] == [300]


@pytest.fixture
def ended(site, monkeypatch):
    """A client, and two jobs of different tenants that succeeded long enough ago to be read at once."""
    monkeypatch.setattr(reader, "_MIN_AGE_SECONDS", 0)
    client = site.client()
    jobs = [client.submit("double", numbered(1), tenant=tenant) for tenant in ("ours", "theirs")]
    claim(site, client).commit([answer(job, Y[n : n + 1], complete=True) for n, job in enumerate(jobs)], 0)
    return client, jobs


def test_a_ready_result_is_read_without_following_its_job(ended, monkeypatch):
    monkeypatch.delattr(reader, "Feed")
    result = ended[1][1].result()
    np.testing.assert_array_equal(result["Y"], Y[1:2])
    assert (result.valid.tolist(), result.errors, result.model_version) == ([True], {}, "1")
    assert result["Y"].flags.writeable


def test_ready_results_keep_their_places_among_other_outcomes(ended):
    client, (first, second) = ended
    canceled, waiting = client.submit_many("double", [numbered(1)] * 2)
    canceled.cancel()
    outcomes = client.results([first, canceled, "0" * 32, second, waiting], 1, return_exceptions=True)
    assert list(map(type, outcomes)) == [Result, JobCanceled, JobNotFound, Result, WaitTimeout]
    np.testing.assert_array_equal(np.concatenate([outcomes[0]["Y"], outcomes[3]["Y"]]), Y[:2])


def test_a_ready_result_is_hidden_from_other_tenants(ended):
    client, jobs = ended
    reading = client._service.for_tenant("theirs").reader(None)
    outcomes = steps.run(reading.results([job.id for job in jobs], keep_errors=True))
    assert list(map(type, outcomes)) == [JobNotFound, Result]


def test_a_short_wait_reads_only_once_in_an_outage(site, monkeypatch):
    redis, reads, read_small = site.own_redis(), [], JobReads.read_small
    job = site.client().submit("double", numbered(1))
    redis.kill()
    monkeypatch.setattr(reader, "_MIN_AGE_SECONDS", 0)
    monkeypatch.setattr(JobReads, "read_small", lambda *a, **k: reads.append(a) or read_small(*a, **k))
    with pytest.raises(StoreUnavailable):
        job.result(0.4)
    assert len(reads) <= 1  # On a silent Redis, each would take 10 s.
