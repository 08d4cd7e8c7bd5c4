"""A killed worker's tasks do not wait for their leases, and a live worker keeps its own."""

import signal

import psutil
import pytest

from tests.deployment.redises import documented_rights
from tests.rows import assert_doubled, numbered
from tests.waiting import eventually

ENDLESS = {"lease_seconds": 3600}


def started(site, journal, sleep):
    job = site.client().submit("puppet", numbered(1), parameters=journal.parameters(sleep=sleep))
    eventually(journal.calls)
    return job


def after_sweeps(site, milliseconds):
    """Returns once the workers have swept for this long."""
    raw, key = site.raw(), site.key("swept")
    first = int(eventually(lambda: raw.get(key)))
    eventually(lambda: int(raw.get(key)) > first + milliseconds)


def test_a_killed_workers_task_resumes_without_its_lease_running_out(site, journal):
    worker = site.worker(**ENDLESS)
    job = started(site, journal, sleep=0.5)
    worker.kill()
    site.worker(**ENDLESS)
    assert_doubled(job.result(30), numbered(1))
    assert site.client().stats().models["puppet"].total.rescues == 1


def test_a_killed_childs_task_resumes_and_its_siblings_task_runs_once(site, journal):
    worker, raw = site.worker("--pool=prefork", "--concurrency=2", **ENDLESS), site.raw()
    client = site.client()
    jobs = [
        client.submit(model, numbered(1, n), parameters=journal.parameters(sleep=3))
        for n, model in enumerate(("puppet", "double"))
    ]
    eventually(lambda: raw.zcard(site.key("leases")) == len(journal.calls()) == 2)
    psutil.Process(worker.pid).children()[0].kill()
    for n, result in enumerate(client.results(jobs, 30)):
        assert_doubled(result, numbered(1, n))
    assert len(journal.rows()) == 3


def test_a_frozen_worker_keeps_its_lease(site, journal):
    frozen = site.worker(**ENDLESS)
    job = started(site, journal, sleep=0.5)
    frozen.signal(signal.SIGSTOP)
    site.worker(**ENDLESS)
    after_sweeps(site, 1100)
    ((_, runs_out_at),) = site.raw().zrange(site.key("leases"), 0, -1, withscores=True)
    assert runs_out_at / 1000 > site.raw().time()[0] + 3000
    frozen.signal(signal.SIGCONT)
    assert_doubled(job.result(30), numbered(1))
    assert journal.rows() == [0]


@pytest.mark.parametrize("when", ["before it starts", "while it works"])
def test_a_worker_that_may_not_subscribe_keeps_its_tasks(site, journal, when):
    server = site.own_redis()
    admin, rights = site.raw(), documented_rights(site.namespace, database=0)
    narrower = [each for each in rights if each != f"&{site.namespace}:*"]
    narrower += [f"&{site.namespace}:events", f"&{site.namespace}:celery:*"]

    def allow(rules):
        admin.execute_command("ACL", "SETUSER", "worker", "resetchannels", "on", ">secret", *rules)

    allow(narrower if when == "before it starts" else rights)
    worker = site.worker(redis_url=server.url.replace("//", "//worker:secret@"))
    job = started(site, journal, sleep=2.5)
    allow(narrower)
    assert_doubled(job.result(30), numbered(1))
    assert journal.rows() == [0]
    assert worker.log.read_text().count("will wait for lease_seconds") == 1


def test_a_worker_whose_subscription_keeps_breaking_keeps_its_tasks_and_subscribes_again(site, journal):
    site.own_redis()
    site.worker()
    raw, job = site.raw(), started(site, journal, sleep=2.5)

    def break_it():
        for each in raw.client_list(_type="pubsub"):
            if each["sub"] == "1":
                raw.client_kill_filter(_id=each["id"])
        return job.status().state.final

    eventually(break_it)
    assert (job.status().state, journal.rows()) == ("succeeded", [0])
    eventually(lambda: raw.pubsub_channels(site.key("alive:*")))
