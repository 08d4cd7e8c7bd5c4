"""Triton that is away, busy or changing, and replicas that come and go."""

import operator
import shutil
import socket

import numpy as np
import pytest
import tritonclient.grpc as triton_client

from tests.models import add_model, puppet
from tests.rows import assert_doubled, numbered
from tests.slow_link import slow_link
from tests.waiting import eventually
from tritonq import JobFailed
from tritonq_workers.devstack.ports import free_port
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.pool import ReplicaPool

EXPLICIT = ["--model-control-mode=explicit", "--load-model=double"]


def detail(job):
    return job.status().detail or ""


def test_jobs_wait_for_a_triton_that_is_down_or_restarts(site):
    triton = site.own_triton("double", start=False)
    site.worker()
    x, client = numbered(3000), site.client()
    large, small = client.submit("double", x, parameters={"sleep": 0.02}), client.submit("double", x[:1])
    eventually(lambda: all(f"Triton is unavailable ({triton.url}" in detail(job) for job in (large, small)))
    triton.start()
    assert_doubled(small.result(30), x[:1])
    eventually(lambda: large.status().rows_done)
    triton.kill()
    eventually(lambda: "Triton" in detail(large))
    triton.start()
    assert_doubled(large.result(60), x)
    assert large.status().detail is None


def test_waiting_for_a_model_frees_the_worker_and_is_quiet(site):
    triton = site.own_triton("double", "puppet", args=EXPLICIT)
    worker = site.worker("--concurrency=1")
    client, raw = site.client(), site.raw()
    waiting = [client.submit("puppet", numbered(1), batch_size=n + 1) for n in range(50)]
    eventually(lambda: "model 'puppet' is not ready" in detail(waiting[-1]))
    assert_doubled(client.infer("double", numbered(1), timeout=30), numbered(1))

    eventually(lambda: b'"length":2000' in (raw.get(site.key("pause:puppet")) or b""))
    assert worker.log.read_text().count("'waiting'") < 10  # One task at a time asks, ever less often.
    with triton_client.InferenceServerClient(triton.url) as admin:
        admin.load_model("puppet")
    assert len(client.results(waiting, 30)) == 50


def test_a_full_queue_in_triton_is_waited_out(site):
    worker = site.worker(max_in_flight=8, retries=0)
    assert_doubled(site.client().infer("narrow", numbered(20), parameters={"sleep": 0.02}), numbered(20))
    assert "Exceeds maximum queue size" in worker.log.read_text()


def test_a_new_version_is_noticed_and_a_running_job_keeps_its_own(site):
    keeps_all = puppet(64, "version_policy { all {} }")
    add_model(site.repository, "double", keeps_all)
    triton = site.own_triton(args=EXPLICIT)
    site.worker(version_grace=0.5)
    client, x = site.client(), numbered(64 * 150)
    admin = site.enter_context(triton_client.InferenceServerClient(triton.url))

    def started(**options):
        job = client.submit("double", x, parameters={"sleep": 0.02}, **options)
        eventually(lambda: job.status().rows_done)
        return job

    old = started()
    assert old.cancel().model_version == "1"
    add_model(site.repository, "double", keeps_all, version=2)
    admin.load_model("double")
    eventually(lambda: client.infer("double", [[1.0]])["Y"] == 3)
    old.retry()
    assert_doubled(old.result(60), x)

    doomed = started(version=1)
    doomed.cancel()
    shutil.rmtree(site.repository / "double" / "1")
    add_model(site.repository, "double", puppet(4), version=2)
    admin.load_model("double")
    np.testing.assert_array_equal(client.infer("double", x[:100])["Y"], 3 * x[:100])  # In smaller chunks now.
    doomed.retry()
    with pytest.raises(JobFailed, match="no version 1 ready, only 2") as raised:
        doomed.result(30)
    assert raised.value.code == "version_gone"


def test_replicas_share_a_job_and_one_may_die_and_return(site, journal):
    first, second = site.own_triton("double"), site.own_triton()
    site.worker(triton_url=f"{first.url},{second.url},127.0.0.1:{free_port()}")

    def served_by():
        return {call["triton"] for call in journal.calls()}

    x = numbered(64 * 100_000, width=1)
    job = site.client().submit("double", x, parameters=journal.parameters(sleep=0.01))
    eventually(lambda: served_by() == {first.pid, second.pid})
    second.kill()
    done = job.status().rows_done
    eventually(lambda: job.status().rows_done > done + 2000)
    second.start()
    eventually(lambda: second.pid in served_by())
    assert job.cancel().state == "canceled"
    result = job.result(partial=True)
    assert result.valid[:done].all()
    np.testing.assert_array_equal(result["Y"][result.valid], 2 * x[result.valid])


def test_a_job_waits_for_the_only_replica_that_has_its_model(site, triton):
    add_model(site.repository, "rare", puppet(8))
    only = site.own_triton()
    site.worker(triton_url=f"{triton.url},{only.url}")
    only.kill()
    client = site.client()
    job = client.submit("rare", numbered(1))
    eventually(lambda: "no other has the model" in detail(job))
    assert client.submit("typo", numbered(1)).wait(30).error.code == "model_not_found"
    only.start()
    assert_doubled(job.result(30), numbered(1))


def test_a_recent_answer_stands_in_while_a_distant_triton_is_asked_again(triton, monkeypatch):
    def ask_twice(url):
        pool = ReplicaPool(ModelSettings(triton_url=url))
        eventually(lambda: pool.check() or pool.up)
        first = pool.replicas[0].inventory.ask_about("double", max_age=0)
        assert first.answered(30)
        return first, pool.replicas[0].inventory.ask_about("double", max_age=1e-9)

    with slow_link(triton.url, 0.2) as url:
        eventually(lambda: operator.is_(*ask_twice(url)))
        eventually(lambda: operator.is_not(*ask_twice(triton.url)))
        monkeypatch.setattr("tritonq_workers.triton.inventory._DISTANT_GRACE_SECONDS", 0.1)
        assert operator.is_not(*ask_twice(url))


def test_a_name_with_several_addresses_is_several_replicas(site, monkeypatch):
    first = site.own_triton("double")
    site.own_triton(host="127.0.0.2", port=first.port)

    def two_addresses(host, port, **_):
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (f"127.0.0.{n}", int(port))) for n in (1, 2)]

    monkeypatch.setattr(socket, "getaddrinfo", two_addresses)
    pool = ReplicaPool(ModelSettings(triton_url=f"triton.test:{first.port}"))
    assert pool.resolve("double", None, load=False).version == "1"
    busy, idle = pool.serving("double", "1")
    busy.count_call(+1)
    assert pool.pick("double", "1") is idle
    assert pool.pick("double", "2") is None
