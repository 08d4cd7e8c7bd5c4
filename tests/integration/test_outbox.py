"""The claim and settle scripts. No notification is sent here."""

import json
import uuid

import pytest

from tests.waiting import eventually
from tritonq.core.status import Delivery
from tritonq.store.connection import Connection
from tritonq.store.outbox import claim, settle
from tritonq_workers.settings import WorkerSettings


class Outbox:
    def __init__(self, site):
        self.client = site.client()
        self.redis = Connection(WorkerSettings.load(redis_url=site.redis_url, namespace=site.namespace))
        site.callback(self.redis.close)

    def ended_job(self, url="http://a.test/"):
        job = self.client.submit("double", [[1.0]], webhook=url)
        job.cancel()
        return job

    def claim(self, **given):
        usual = {
            "loop": "c",
            "token": uuid.uuid4().hex,
            "lease": 60,
            "limit": 9,
            "receiver_limit": 9,
            "busy": {},
        }
        return claim(self.redis, "webhook", **usual | given)

    def settle(self, *arguments):
        settle(self.redis, *arguments)


@pytest.fixture
def outbox(site):
    return Outbox(site)


def notification_keys(site):
    return [name for name in site.lasting_keys() if name.startswith(("notice", "outbox", "lane", "courier"))]


def test_a_repeated_claim_or_settle_changes_nothing(site, outbox):
    job = outbox.ended_job()
    (first,), (again,) = outbox.claim(token="t"), outbox.claim(token="t")
    assert (again.id, again.attempt, outbox.claim()) == (first.id, 1, [])
    outbox.settle(first, "down", 0.001)
    outbox.settle(first)
    assert job.status().deliveries == {"webhook": Delivery(state="pending", attempts=1, error="down")}
    outbox.settle(*eventually(outbox.claim))
    assert job.status().deliveries == {"webhook": Delivery(state="delivered", attempts=2)}
    assert notification_keys(site) == []
    assert site.raw().ttl(site.key(f"job:{job.id}")) > 0


def test_a_lease_that_was_taken_over_settles_nothing(outbox):
    job = outbox.ended_job()
    (lost,) = outbox.claim(lease=0.001)
    (taken,) = eventually(outbox.claim)
    outbox.settle(lost, "too late")
    assert job.status().deliveries["webhook"] == Delivery(state="pending", attempts=2)
    outbox.settle(taken)
    assert job.status().deliveries["webhook"].state == "delivered"


def test_an_overdue_lease_that_nobody_took_still_settles(site, outbox):
    outbox.ended_job()
    (slow,) = outbox.claim(lease=0.001)
    eventually(lambda: outbox.claim(receiver_limit=0) or "lanes:webhook" in notification_keys(site))
    outbox.settle(slow)
    assert notification_keys(site) == []


def test_a_notification_outlives_its_run_and_its_job_and_touches_neither(site, outbox):
    retried, deleted = outbox.ended_job(), outbox.ended_job()
    retried.retry()
    deleted.delete()
    claimed = outbox.claim()
    assert [notification.job.state for notification in claimed] == ["canceled", "canceled"]
    retried.cancel()
    for notification in claimed:
        outbox.settle(notification)
    assert retried.status().deliveries["webhook"] == Delivery(state="pending", attempts=0)
    assert not site.raw().exists(site.key(f"job:{deleted.id}"))
    (second,) = outbox.claim()
    assert second.id not in [notification.id for notification in claimed]


def test_a_receivers_backlog_hides_no_other_receiver(outbox):
    for number in range(250):
        outbox.ended_job(f"http://user{number}@SLOW.test/{number}")
    other = outbox.ended_job("http://other.test/")
    first, second = outbox.claim(receiver_limit=2)
    assert first.receiver == second.receiver
    assert [each.job.id for each in outbox.claim(receiver_limit=2, busy={first.receiver: 2})] == [other.id]


def test_a_newer_format_is_left_as_it_is_and_blocks_nothing(site, outbox):
    raw, newer = site.raw(), json.dumps({"format": 99, "unknown": []}).encode()
    for number in range(250):
        raw.set(site.key(f"notice:{number}"), newer)
        raw.zadd(site.key("outbox:webhook"), {number: 0})
    job = outbox.ended_job()
    raw.set(site.key(f"job:{job.id}"), newer)
    outbox.settle(*eventually(outbox.claim))
    assert raw.mget(site.key("notice:0"), site.key(f"job:{job.id}")) == [newer, newer]
    assert raw.zcard(site.key("outbox:webhook")) == 250


def test_notifications_move_while_redis_is_full(site):
    site.own_redis()
    outbox = Outbox(site)
    job = outbox.ended_job()
    site.raw().config_set("maxmemory", 1)
    outbox.settle(*outbox.claim())
    assert job.status().deliveries["webhook"].state == "delivered"
