"""Jobs that are too large, too many or too late do no harm to other jobs."""

import json
from itertools import product

import pytest

from tests.by_hand import answer, claim, next_message
from tests.rows import assert_doubled, numbered
from tests.waiting import eventually
from tritonq import JobFailed
from tritonq.store.catalog import CatalogEntry, publish
from tritonq.store.leases import ClaimRefused, Lease, set_limit, sweep
from tritonq.store.payloads import RedisPayloads

HALF_A_MEGABYTE = numbered(1, width=1 << 17)


def claim_low(site, client):
    site.raw().lmove(site.key("celery:default:9"), site.key("celery:default"))
    return claim(site, client)


def commands(raw, *names):
    stats = raw.info("commandstats")
    return sum(stats.get(f"cmdstat_{name}", {"calls": 0})["calls"] for name in names)


@pytest.mark.parametrize("limit", ["maxmemory", "max_store_bytes"])
@pytest.mark.parametrize("rows", [1, 200], ids=["many jobs", "one job"])
def test_low_priority_output_leaves_room_for_normal_jobs(site, limit, rows):
    site.own_redis(*(["--maxmemory", "60mb"] if limit == "maxmemory" else []))
    client = site.client(**({"max_store_bytes": 42 << 20} if limit == "max_store_bytes" else {}))
    jobs = client.submit_many("double", [numbered(rows)] * (200 // rows), priority="low")
    lease = claim_low(site, client)
    for job, row in product(jobs, range(rows)):
        if lease.commit([answer(job, HALF_A_MEGABYTE, row, grows=True)], 0):
            break
        client.submit("other", numbered(1))
    assert len(client.jobs(model="other")) > 40
    with pytest.raises(JobFailed, match=f"of a low-priority job: raise (its )?{limit}"):
        job.result(0)


def test_a_low_priority_job_with_little_output_ends_in_a_redis_that_others_have_filled(site):
    site.own_redis("--maxmemory", "60mb")
    client = site.client()
    large, small = client.submit_many("double", [numbered(100), numbered(2)], priority="low")
    lease = claim_low(site, client)
    site.raw().setrange("ballast", 42 << 20, "x")
    for row in range(100):
        if lease.commit([answer(large, HALF_A_MEGABYTE, row, grows=True)], 0):
            break
    for row in range(2):
        lease.commit([answer(small, HALF_A_MEGABYTE, row, grows=True)], 0)
    assert (large.status().error.code, small.status().state) == ("store_full", "succeeded")


def test_a_worker_fails_a_low_priority_job_whose_output_would_lock_out_normal_jobs(site):
    site.own_redis("--maxmemory", "200mb")
    site.worker()
    client = site.client()
    low = client.submit("double", numbered(40_000, width=10), parameters={"widen": 100}, priority="low")
    assert low.wait(60).error.code == "store_full"
    assert_doubled(client.infer("double", numbered(1), timeout=30), numbered(1))


def test_the_notification_of_a_full_store_reports_no_discarded_rows(site):
    site.own_redis()
    client, raw = site.client(), site.raw()
    client.submit("double", numbered(7), priority="low")
    job = client.submit("double", numbered(30), webhook="http://127.0.0.1:9/never-called")
    lease = claim(site, client, of=job)
    lease.commit([answer(job, numbered(10), failed=2)], 0)
    raw.config_set("maxmemory", 1)
    lease.commit([answer(job, numbered(10), 10, grows=True)], 0)
    raw.config_set("maxmemory", 0)
    told = json.loads(raw.get(site.key(f"notice:{job.id}-1-webhook")))["job"]
    assert (told["error"]["code"], told["rows_done"], told["rows_failed"]) == ("store_full", 0, 0)
    assert int(raw.hget(site.key("backlog"), "rows:double")) == 7


def test_tasks_of_overdue_jobs_are_dropped_together_without_reading_them(site):
    site.own_redis()
    client, raw = site.client(), site.raw()
    client.submit_many("double", [numbered(1)] * 512 * 4, deadline=0.001)
    live = client.submit("double", numbered(1))
    client.submit_many("double", [numbered(1)] * 100, deadline=0.001)
    client.submit("other", numbered(1), deadline=0.2).wait()
    redis, (task, message) = client._service.redis, next_message(site)
    raw.config_resetstat()
    with pytest.raises(ClaimRefused, match="its jobs have ended"):
        Lease(redis, RedisPayloads(redis), task, 60).claim(message)
    assert commands(raw, "get", "mget") < 30

    lease = claim(site, client)
    lease.commit([answer(live, 2 * numbered(1), complete=True)], 0)
    lease.finish()
    assert_doubled(live.result(0), numbered(1))
    site.worker()
    eventually(lambda: site.lasting_keys() == [])
    assert len(client.jobs(state="timed_out", limit=3000)) == 512 * 4 + 101


def test_a_sweep_ends_overdue_jobs_in_groups_and_a_bounded_number_at_a_time(site):
    site.own_redis()
    client, raw = site.client(), site.raw()
    client.submit_many("double", [numbered(1)] * 3000, deadline=0.001)
    for n in range(300):
        last = client.submit("double", numbered(1), deadline=0.001, idempotency_key=str(n))
    last.wait()
    raw.config_resetstat()
    sweep(client._service.redis)
    assert raw.zcard(site.key("jobs:timed_out")) == 1001
    assert commands(raw, "zadd", "zrem") < 100

    left = [raw.zcard(site.key("deadlines"))]
    while left[-1]:
        eventually(lambda: sweep(client._service.redis) and raw.zcard(site.key("deadlines")) < left[-1])
        left.append(raw.zcard(site.key("deadlines")))
    assert left[-3:] == [199, 99, 0]
    assert not raw.exists(site.key("backlog"))


@pytest.mark.parametrize(
    ("wanted", "limit"),
    [([8, 64], 8), ([4, 12], 4), ([64, 8, 64], 8), ([64, 17], 64), ([12, 4], 4)],
    ids=["raises", "lowers less", "raises after a raise", "raises less", "lowers more"],
)
def test_a_stale_measurement_does_not_undo_a_change_of_the_permit_limit(site, wanted, limit):
    client, raw, key = site.client(), site.raw(), site.key("limit:double")
    publish(client._service.redis, "", {"double": CatalogEntry("default", 3, 100)}, [], [], {})
    raw.set(key, 16)
    for each in wanted:
        set_limit(client._service.redis, "double", each, measured_at=16)
    assert int(raw.get(key)) == limit
    set_limit(client._service.redis, "double", 80, measured_at=limit)
    assert int(raw.get(key)) == 80
