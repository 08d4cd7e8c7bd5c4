"""What reaches the broker of the user's Celery app. The Django example's test runs such a task."""

import base64
import json

import pytest
from celery import Celery

from tests.waiting import eventually
from tritonq.core.status import Delivery
from tritonq.store.connection import Connection
from tritonq_workers.notifications.delivery import delivery_loops
from tritonq_workers.settings import WorkerSettings

signature = Celery(set_as_current=False).signature


@pytest.fixture
def start_delivery(site, monkeypatch):
    """Starts a worker's delivery loops in this process. The user's queues are keys of the site."""

    def start(**settings):
        celery = {"broker_transport_options": {"global_keyprefix": site.key("app:")}}
        usual = {"broker_url": site.redis_url, "backoff_base": 0.01, "backoff_cap": 0.05}
        settings = usual | settings | {"celery": celery | settings.get("celery", {})}
        for name, value in site.env(**{f"on_done_{name}": each for name, each in settings.items()}).items():
            monkeypatch.setenv(name, value)
        site.callback((redis := Connection(WorkerSettings.load())).close)
        for loop in delivery_loops(WorkerSettings.load(), redis):
            site.callback(loop.stop)
            loop.start()

    return start


def end_job(site, on_done):
    job = site.client().submit("double", [[1.0]], on_done=on_done)
    job.cancel()
    return job


def next_message(site, queue="celery"):
    raw = site.raw()
    message = json.loads(eventually(lambda: raw.rpop(site.key(f"app:{queue}"))))
    assert message["content-type"] == "application/json"
    return message["headers"], *json.loads(base64.b64decode(message["body"]))[:2]


def test_the_task_gets_the_job_id_first_once_for_each_run(site, start_delivery):
    start_delivery()
    job = end_job(site, signature("photos.store", args=[2**62, []], kwargs={"name": "Zoë"}))
    first, args, kwargs = next_message(site)
    assert (first["task"], args, kwargs) == ("photos.store", [job.id, 2**62, []], {"name": "Zoë"})
    eventually(lambda: job.status().deliveries == {"on_done": Delivery(state="delivered", attempts=1)})
    job.retry()
    job.cancel()
    assert next_message(site)[0]["id"] != first["id"]


def test_an_immutable_signature_keeps_its_arguments_and_options(site, start_delivery):
    start_delivery()
    end_job(site, signature("photos.store", args=[7], immutable=True).set(queue="photos", countdown=60))
    headers, args, _ = next_message(site, "photos")
    assert args == [7] and headers["eta"]


def test_the_settings_route_the_task_and_nothing_makes_it_a_pickle(site, start_delivery):
    start_delivery(celery={"task_routes": {"photos.*": {"queue": "routed"}}, "task_serializer": "pickle"})
    job = end_job(site, signature("photos.store").set(serializer="pickle", compression="zlib"))
    assert next_message(site, "routed")[1] == [job.id]


def test_a_broker_that_refuses_is_tried_again_and_its_password_is_not_shown(site, start_delivery, caplog):
    user = site.namespace
    start_delivery(broker_url=site.redis_url.replace("//", f"//{user}:hunter2@"), retries=10_000)
    job = end_job(site, signature("photos.store"))
    error = eventually(lambda: job.status().deliveries["on_done"].error)
    assert "the broker did not take it" in error and "hunter2" not in error + caplog.text
    site.callback(site.raw().acl_deluser, user)
    site.raw().execute_command("ACL", "SETUSER", user, "on", ">hunter2", "~*", "+@all")
    assert next_message(site)[1] == [job.id]


def test_with_no_broker_the_status_names_the_setting(site, start_delivery):
    start_delivery(broker_url="", retries=0)
    job = end_job(site, signature("photos.store"))
    assert "TRITONQ_ON_DONE_BROKER_URL" in eventually(lambda: job.status().deliveries["on_done"].error)
