"""Small jobs are stored, changed and read many at a time. Each must still be a job of its own."""

import json

import numpy as np
import pytest

from tests.by_hand import answer, claim, ended_jobs
from tests.models import REJECTS
from tests.rows import assert_doubled, numbered
from tests.waiting import eventually
from tritonq import JobCanceled, JobFailed, JobNotFound, QueueFull


def one_row_jobs(client, count, model="double", **options):
    inputs, metadata = [numbered(1, n) for n in range(count)], [{"n": n, "a\nb": ",\n"} for n in range(count)]
    return client.submit_many(model, inputs, metadata=metadata, **options)


def answers(jobs, factor=2):
    return [answer(job, factor * numbered(1, n), complete=True) for n, job in enumerate(jobs)]


@pytest.mark.parametrize("renewed", [False, True])
def test_jobs_of_one_group_go_their_own_ways(site, renewed):
    client = site.client()
    jobs = canceled, deleted, retried, *others = one_row_jobs(client, 6)
    lease = claim(site, client)
    if renewed:
        assert ended_jobs(lease, jobs) == set()
        assert len(client.jobs(state="running")) == 6
    canceled.cancel(), deleted.delete(), retried.cancel(), retried.retry()
    lease.commit(answers(jobs), 0)
    lease.commit(answers(jobs, factor=3), 0)

    assert ended_jobs(lease, [retried, deleted]) == {retried.id, deleted.id}
    assert [status.id for status in client.jobs(state="succeeded")] == [job.id for job in others][::-1]
    assert [(status.id, status.run) for status in client.jobs(state="queued")] == [(retried.id, 2)]
    lease.finish()
    site.worker()
    for n, job in enumerate([retried, *others], 2):
        assert_doubled(job.result(30), numbered(1, n))
        assert job.status().metadata == {"n": n, "a\nb": ",\n"}
    first, second = client.results([canceled, deleted], return_exceptions=True)
    assert (type(first), type(second)) == (JobCanceled, JobNotFound)
    eventually(lambda: site.lasting_keys() == [])


def test_each_of_the_jobs_times_out_counts_and_posts_its_own_notification(site):
    client, raw = site.client(), site.raw()
    jobs = one_row_jobs(client, 3, deadline=0.05, webhook="https://example.invalid/")
    lease = claim(site, client)
    due_at = raw.zscore(site.key("deadlines"), jobs[0].id)
    eventually(lambda: raw.time()[0] * 1000 > due_at)
    lease.commit(answers(jobs), 0)

    assert raw.zcard(site.key("jobs:timed_out")) == 3
    assert not raw.exists(site.key("backlog"), site.key("deadlines"), site.key("queued:double"))
    assert client.stats().models["(unknown)"].total.timed_out == 3
    for n, job in enumerate(jobs):
        notified = json.loads(raw.get(site.key(f"notice:{job.id}-1-webhook")))["job"]
        assert (notified["id"], json.loads(notified["metadata"])["n"]) == (job.id, n)
        assert raw.ttl(site.key(f"input:{job.id}")) > 0


def test_many_jobs_take_the_index_commands_of_one(site):
    site.own_redis()
    client, raw = site.client(), site.raw()

    def index_commands(count):
        raw.config_resetstat()
        jobs = one_row_jobs(client, count)
        lease = claim(site, client)
        lease.commit(answers(jobs), 0)
        lease.finish()
        return [raw.info("commandstats")[f"cmdstat_{name}"]["calls"] for name in ("zadd", "zrem", "rpush")]

    assert index_commands(200) == index_commands(1)
    counts = client.stats().models["(unknown)"].total
    assert (counts.succeeded, counts.rows) == (201, 201)


def test_a_submit_whose_reply_is_lost_stores_each_job_once(site, monkeypatch):
    client = site.client()
    client.jobs()
    send = client._service.redis._send
    with monkeypatch.context() as patch:
        patch.setattr(client._service.redis, "_send", lambda *args: send(*args) and send(*args))
        jobs = one_row_jobs(client, 5)
    (members,) = site.raw().keys(site.key("members:*"))
    assert site.raw().lrange(members, 0, -1) == [f"{job.id} 1 0 1".encode() for job in jobs]
    assert client.stats().models["(unknown)"].backlog_jobs == 5


def test_the_jobs_before_a_refusal_are_stored_and_no_others(site):
    client = site.client(max_backlog_jobs=3)
    with pytest.raises(QueueFull) as raised:
        one_row_jobs(client, 5)
    assert len(site.raw().keys(site.key("input:*"))) == 3
    site.worker()
    results = client.results(raised.value.accepted, 30)
    assert [result["Y"][0, 0] for result in results] == [0, 2, 4]


def test_inputs_of_one_size_are_each_checked_against_the_model(client):
    x = np.ones((1, 2), np.float32)
    inputs = [{"X": x}, {"Z": x}, {"X": x.view(np.int32)}, {"X": 3 * x}, {"X": x.reshape(2, 1)}]
    good, misnamed, converted, again, tall = client.results(
        client.submit_many("double", inputs), 30, return_exceptions=True
    )
    assert_doubled(good, x)
    assert isinstance(misnamed, JobFailed)
    assert_doubled(converted, x.view(np.int32).astype(np.float32))
    assert_doubled(again, 3 * x)
    assert_doubled(tall, x.reshape(2, 1))


def test_ready_results_are_whole_and_the_callers_own(client):
    inputs = [numbered(1), numbered(1, at_0=REJECTS), numbered(3)]
    jobs = client.submit_many("puppet", inputs, on_row_error="skip")
    jobs.append(client.submit("text", {"TEXT": ["ccc", "a", "bb"], "TIMES": [1, 1, 1]}))
    for job in jobs:
        job.wait(30)
    one, skipped, three, texts = client.results(jobs)
    assert_doubled(three, numbered(3))
    assert (one["Y"].flags.writeable, one["Y"].flags.aligned, one.model_version) == (True, True, "1")
    assert (skipped.valid.tolist(), skipped.errors) == ([False], {0: "a row is out of range"})
    assert texts["REPEATED"].ravel().tolist() == [b"ccc", b"a", b"bb"]
    with pytest.raises(JobNotFound):
        list(client._service.for_tenant("someone else").reader(0).results([jobs[0].id], keep_errors=False))


def test_a_small_result_comes_inline_with_its_event(site):
    client, raw = site.client(), site.raw()
    (job,) = one_row_jobs(client, 1)
    waiting = client._service.reader(30).result(job.id)
    watch = next(waiting).watch
    watch.wait(0)
    eventually(watch.take_changes)  # The subscription has begun.
    claim(site, client).commit(answers([job]), 0)
    eventually(lambda: watch.inline_results)
    raw.delete(site.key(f"result:{job.id}"))
    assert_doubled(next(waiting), numbered(1))


def test_a_large_record_does_not_go_to_every_waiter(site):
    client, events = site.client(), site.enter_context(site.raw().pubsub())
    events.subscribe(site.key("events"))
    assert events.get_message(timeout=30)["type"] == "subscribe"
    job = client.submit("double", numbered(1), metadata={"notes": "x" * 10_000})
    claim(site, client).commit(answers([job]), 0)
    assert events.get_message(timeout=30)["data"] == job.id.encode()
