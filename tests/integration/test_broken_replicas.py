"""A replica that calls its model ready and fails every request, as after a CUDA error."""

import socket
import subprocess
import sys

import httpx
from celery import Celery

from tests.fragile import BREAKS, REFUSED, Fragile
from tests.models import KILLS_MODEL, RAISES
from tests.rows import assert_doubled, numbered
from tests.waiting import eventually
from tritonq_workers.celery_app.broker import broker_settings
from tritonq_workers.settings import WorkerSettings

GONE, CUDA = "the accelerator is gone", "CUDA error: device-side assert triggered"


def doctor(site):
    command = [sys.executable, "-m", "tritonq", "doctor"]
    return subprocess.run(command, env=site.environ(), capture_output=True, text=True, check=False)


def is_ready(client):
    return client.models()[0].ready


def test_jobs_go_around_a_broken_replica_until_it_recovers(site):
    model = Fragile(site, replicas=2)
    model.flag("broken").write_text(GONE)
    site.workers(2)
    client, x = site.client(), numbered(4000)
    assert_doubled(client.infer("fragile", x, on_row_error="skip", timeout=60), x)
    eventually(lambda: site.raw().exists(site.key("health")))
    assert_doubled(client.infer("fragile", x, timeout=60), x)
    assert model.calls_to(0) < 200  # Each job has 500 chunks.
    assert is_ready(client)
    checked = doctor(site)
    assert f"fails every request on {model.tritons[0].url}: {GONE}" in checked.stdout
    assert checked.returncode == 0

    model.flag("broken").unlink()
    before = model.calls_to(0)
    eventually(lambda: client.infer("fragile", x[:400], timeout=60) and model.calls_to(0) > before + 40)


def test_jobs_wait_for_the_only_replica_and_everyone_is_told(site):
    model = Fragile(site)
    site.worker(backoff_base=0.01)
    client, ready_url = site.client(), f"{site.gateway().url}/v2/models/fragile/ready"
    client.infer("fragile", numbered(1), timeout=30)
    model.flag("broken").write_text(GONE)
    jobs = [client.submit("fragile", numbered(1, n), on_row_error="skip") for n in range(20)]
    eventually(lambda: GONE in (jobs[-1].status().detail or "") and not is_ready(client))
    assert httpx.get(ready_url).status_code == 503
    assert httpx.get(ready_url.replace("/ready", "/versions/1/ready")).status_code == 503
    checked = doctor(site)
    assert (checked.returncode, "version 1 is ready" in checked.stdout) == (1, False)
    assert not any(job.status().state.final for job in jobs)

    model.flag("broken").unlink()
    for n, result in enumerate(client.results(jobs, 60)):
        assert_doubled(result, numbered(1, n))

    model.flag("broken").write_text(GONE)
    job = client.submit("fragile", numbered(1))
    eventually(lambda: not is_ready(client))
    job.cancel()
    model.flag("broken").unlink()
    eventually(lambda: httpx.get(ready_url).status_code == 200, timeout=15)  # No job is needed for that.


def test_the_row_that_breaks_a_replica_is_found_and_no_other_is_blamed(site):
    model = Fragile(site)
    site.worker(backoff_base=0.01)
    client = site.client()
    client.infer("fragile", numbered(1), timeout=30)
    guilty = client.submit("fragile", numbered(8, at_5=BREAKS), on_row_error="skip")
    innocent = [client.submit("fragile", numbered(1, n)) for n in range(20)]

    def mend_until_done():
        if not is_ready(client):
            model.flag("broken").unlink(missing_ok=True)
            eventually(lambda: is_ready(client) or model.flag("broken").exists())
        return all(job.status().state.final for job in (guilty, *innocent))

    eventually(mend_until_done, timeout=90, every=0.2)
    assert list(guilty.result().errors) == [5]
    for n, job in enumerate(innocent):
        assert_doubled(job.result(), numbered(1, n))


def test_a_worker_that_has_seen_no_answer_borrows_a_good_row(site):
    model = Fragile(site)
    first = site.worker()
    client = site.client()
    client.infer("fragile", numbered(1), timeout=30)
    assert not site.raw().keys(site.key("good_row:*"))
    site.worker(retries=0)
    # The first worker takes no more tasks, and only keeps what it knows.
    app = site.enter_context(Celery(set_as_current=False))
    app.conf.update(broker_settings(WorkerSettings.load(redis_url=site.redis_url, namespace=site.namespace)))
    node = f"{first.name}@{socket.gethostname()}"
    assert app.control.cancel_consumer("default", destination=[node], reply=True, timeout=10)
    model.flag("broken").write_text(GONE)
    job = client.submit("fragile", numbered(1))
    eventually(lambda: not is_ready(client))
    model.flag("broken").unlink()
    assert_doubled(job.result(60), numbered(1))


def test_a_model_that_has_never_answered_gets_no_row_skipped(site):
    model = Fragile(site)
    worker = site.worker(backoff_base=0.01)
    client = site.client()
    model.flag("broken").write_text(GONE)
    assert client.submit("fragile", numbered(1), on_row_error="skip").wait(30).error.code == "model_error"

    model.flag("broken").write_text(CUDA)
    job = client.submit("fragile", numbered(1), on_row_error="skip")
    eventually(lambda: worker.log.read_text().count(job.id) >= 5)
    assert not is_ready(client)
    model.flag("broken").unlink()
    assert_doubled(job.result(30), numbered(1))


def test_a_bad_row_is_tried_on_both_replicas_and_breaks_neither(site):
    model = Fragile(site, replicas=2)
    site.worker(retries=0)
    result = site.client().infer("fragile", numbered(8, at_3=REFUSED), on_row_error="skip", timeout=30)
    assert list(result.errors) == [3]
    assert len({call["triton"] for call in model.journal.calls() if call["rows"] == [REFUSED]}) == 2
    assert not site.raw().exists(site.key("health"))


def test_a_model_whose_process_died_is_not_ready(site):
    site.own_triton("double")
    site.worker()
    client = site.client()
    client.submit("double", numbered(1, KILLS_MODEL))
    eventually(lambda: not is_ready(client))


FAKE_DNS = """
import pathlib, socket
real = socket.getaddrinfo
def getaddrinfo(host, port, *args, **options):
    hosts = pathlib.Path({hosts!r}).read_text().split() if host == "triton.test" else [host]
    return [found for each in hosts for found in real(each, port, *args, **options)]
socket.getaddrinfo = getaddrinfo
"""


def test_a_replica_that_leaves_dns_during_a_search_costs_no_worker(site, monkeypatch):
    model = Fragile(site)
    port = model.tritons[0].port
    site.own_triton(host="127.0.0.2", port=port)
    (hosts := site.folder / "hosts").write_text("127.0.0.1")
    (site.folder / "sitecustomize.py").write_text(FAKE_DNS.format(hosts=str(hosts)))
    monkeypatch.setenv("PYTHONPATH", str(site.folder))
    worker = site.worker(triton_url=f"triton.test:{port}", retries=0, backoff_base=5)
    job = site.client().submit("fragile", numbered(2, at_1=REFUSED), on_row_error="skip")
    eventually(lambda: [REFUSED] in [call["rows"] for call in model.journal.calls()])
    hosts.write_text("127.0.0.2")  # The search is waiting to give the row its second try.
    assert list(job.result(60).errors) == [1]
    assert "Traceback" not in worker.log.read_text()
    assert not site.raw().hget(site.key("totals:fragile"), "rescues")


def test_a_remembered_row_that_has_gone_bad_does_not_keep_good_rows_waiting(site, tmp_path):
    site.worker(backoff_base=0.01, retries=1)
    client, expired = site.client(), tmp_path / "expired"
    client.infer("double", numbered(1), parameters={"fail_while": str(expired)}, timeout=30)
    expired.touch()
    result = client.infer("double", numbered(8, at_0=RAISES), on_row_error="skip", timeout=60)
    assert list(result.errors) == [0]
