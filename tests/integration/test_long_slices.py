"""A slice of a slow model or a distant Triton takes its job's next rows, for as long as nobody else waits."""

import numpy as np
import pytest

from tests.by_hand import Scheduler, answer, ended_jobs
from tests.models import REJECTS
from tests.rows import assert_doubled, numbered
from tests.slow_link import slow_link
from tests.waiting import eventually
from tritonq.core.record import JobSpan
from tritonq.store import catalog
from tritonq.store.leases import LeaseLost, Retry, TaskOutcome, set_limit
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.pool import ReplicaPool
from tritonq_workers.triton.queue_time import QueueTime

ROWS, FIRST = 1000, 256


@pytest.fixture
def scheduler(site):
    return Scheduler(site)


@pytest.fixture
def job(scheduler):
    return scheduler.submit(None, 1, ROWS)[0]


@pytest.fixture
def running(scheduler, job):
    """The lease and the claim of the job's second slice, which has rows 256 to 512 and two permits."""
    scheduler.finish(*scheduler.claim())
    return scheduler.claim()


def test_a_slice_gets_each_row_once(running, job):
    (lease, claim), spans = running, []
    while extended := lease.extend(claim, rows=200, calls=2):
        spans.append(extended[0])
    assert spans == [(512, 712), (712, 912), (912, ROWS)]
    lease.commit([answer(job, numbered(ROWS - FIRST), FIRST)], 0)
    lease.finish()
    assert job.status().state == "succeeded"


def test_added_rows_that_are_not_run_go_to_later_tasks(scheduler, running, job):
    lease, claim = running
    lease.extend(claim, rows=200, calls=2)
    lease.commit([answer(job, numbered(256), FIRST)], 0)
    lease.finish()
    assert sum(turn.total() for turn in scheduler.turns()) == ROWS - 512
    assert job.status().state == "succeeded"


def test_added_rows_are_rescued_from_a_lost_worker(scheduler, running):
    lease, claim = running
    lease.extend(claim, rows=200, calls=2)
    lease.give_up("", "it crashed", "worker_lost")
    assert lease.extend(claim, rows=200, calls=2) is None
    lease, claim = scheduler.claim()
    assert claim.pending[0].spans == [(256, 512), (512, 712)]
    assert lease.extend(claim, rows=200, calls=2) is None


def test_an_extension_whose_reply_was_lost_is_not_made_twice(running):
    lease, claim = running
    first = lease.extend(claim, rows=200, calls=2)
    lease.extensions -= 1
    assert lease.extend(claim, rows=200, calls=2) == first
    assert lease.extend(claim, rows=200, calls=2)[0] == (712, 912)


def test_a_slice_whose_extension_redis_has_lost_commits_nothing(site, scheduler, running, job):
    (lease, claim), raw = running, scheduler.raw
    before = {key: raw.dump(key) for key in raw.keys(site.key("*")) if raw.ttl(key) == -1}
    lease.extend(claim, rows=200, calls=2)
    for key, value in before.items():
        raw.restore(key, 0, value, replace=True)
    with pytest.raises(LeaseLost):
        lease.commit([answer(job, numbered(200), 512)], 0)
    assert ended_jobs(lease, [job]) is None


OTHER_NEEDS = {
    "a job waits": lambda scheduler, _: (scheduler.submit(None, 1, ROWS), scheduler.claim()),
    "a tenant's job waits": lambda scheduler, _: (scheduler.submit("acme", 1, ROWS), scheduler.claim()),
    "the model is paused": lambda scheduler, _: scheduler.client.pause("double"),
    "the model backs off": lambda scheduler, _: (
        scheduler.submit(None, 1),
        scheduler.claim()[0].finish(TaskOutcome(backoff="Triton is down")),
    ),
    "the job is canceled": lambda _, job: job.cancel(),
}


@pytest.mark.parametrize("need", OTHER_NEEDS)
def test_a_slice_gets_no_more_rows_if(scheduler, running, job, need):
    lease, claim = running
    assert lease.extend(claim, rows=64, calls=2)
    OTHER_NEEDS[need](scheduler, job)
    assert lease.extend(claim, rows=64, calls=2) is None


def test_a_retry_gets_no_more_rows(scheduler, running, job):
    retry = Retry([JobSpan(job.id, 1, 256, 512)], "an error", attempts=1)
    running[0].finish(TaskOutcome(reached_triton=True, retries=[retry]))
    lease, claim = scheduler.claim()
    assert claim.attempts == 1
    assert lease.extend(claim, rows=64, calls=2) is None


def test_a_slice_follows_the_models_limit(site, scheduler, running):
    lease, claim = running
    entry = catalog.CatalogEntry("default", 3, 99, max_batch_size=64, chunk_rows=64)
    catalog.publish(scheduler.redis, "", {"double": entry}, [], [], {})

    def calls_and_permits(limit, in_flight):
        nonlocal claim
        set_limit(scheduler.redis, "double", limit, measured_at=claim.limit)
        _, claim = lease.extend(claim, rows=64, calls=in_flight)
        return claim.calls, int(scheduler.raw.hget(site.key("permits:double"), lease.task_id).split()[1])

    assert calls_and_permits(limit=41, in_flight=2) == (40, 40)
    assert calls_and_permits(limit=11, in_flight=25) == (10, 25)
    assert calls_and_permits(limit=11, in_flight=10) == (10, 10)


@pytest.fixture
def infer(site, triton):
    """Runs a job on a new worker, once that has learned that Triton is far away."""
    site.triton_url = site.enter_context(slow_link(triton.url, 0.04))
    worker, client = site.worker(max_in_flight=9), site.client()

    def infer(x, **options):
        return client.infer("puppet", x, timeout=60, **options)

    def extends_slices():
        assert_doubled(infer(numbered(ROWS)), numbered(ROWS))
        return "'extensions'" in worker.log.read_text()

    eventually(extends_slices)
    return infer


def test_triton_gets_each_batch_once(infer, journal):
    x = numbered(2003)
    assert_doubled(infer(x, parameters=journal.parameters()), x)
    expected = [list(range(start, min(start + 8, len(x)))) for start in range(0, len(x), 8)]
    assert sorted(call["rows"] for call in journal.calls()) == expected


def test_a_bad_row_among_added_rows_is_skipped(infer):
    x = numbered(2003, at_1700=REJECTS)
    result = infer(x, on_row_error="skip")
    assert list(result.errors) == [1700]
    np.testing.assert_array_equal(result["Y"][result.valid], np.delete(2 * x, 1700, axis=0))


def test_the_round_trip_is_measured_again_after_an_outage(site, triton):
    pool = ReplicaPool(ModelSettings(triton_url=site.enter_context(slow_link(triton.url, 0.04))))
    spec, queue_time = pool.resolve("double", None, load=False), QueueTime(pool)
    (replica,) = pool.replicas
    for problem in (None, "it is down", None):
        replica.problem = problem
        queue_time.since_last_reading(spec)
    assert queue_time.round_trip >= 0.04
