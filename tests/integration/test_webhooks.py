"""Webhooks, delivered only to receivers that the tests start on loopback."""

import base64
import ssl
import time

import pytest
import trustme
from standardwebhooks import Webhook, WebhookVerificationError

from tests.models import REJECTS
from tests.receiver import SECRET, Receiver, stall
from tests.waiting import eventually
from tritonq.core.status import Delivery, status_json
from tritonq.store.connection import Connection
from tritonq_workers.notifications.delivery import MAX_IN_FLIGHT, MAX_IN_FLIGHT_PER_RECEIVER, delivery_loops
from tritonq_workers.settings import WorkerSettings

USUAL = {"secret": SECRET, "allow": "127.0.0.1", "backoff_base": 0.001, "timeout": 120}
OTHER_SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


def named(**settings):
    return {f"webhooks_{name}": value for name, value in (USUAL | settings).items()}


@pytest.fixture
def deliver(site, monkeypatch):
    """Runs a worker's delivery loops in this process, and ends a job that has a webhook."""

    def start(url, **settings):
        for name, value in site.env(**named(**settings)).items():
            monkeypatch.setenv(name, value)
        site.callback((redis := Connection(WorkerSettings.load())).close)
        for loop in delivery_loops(WorkerSettings.load(), redis):
            site.callback(loop.stop)
            loop.start()
        job = site.client().submit("double", [[1.0]], webhook=url)
        job.cancel()
        return job

    return start


def settled(job):
    eventually(lambda: job.wait(30).deliveries["webhook"].state != "pending")
    return job.status().deliveries["webhook"]


def test_a_worker_posts_each_final_state_signed(site):
    receiver, client = site.enter_context(Receiver()), site.client()
    options = {"webhook": receiver.url, "metadata": {"photo": 2**62, "tags": [], "name": "Zoë"}}
    canceled = client.submit("double", [[1.0]], **options)
    canceled.cancel()
    late = client.submit("double", [[1.0]], deadline=0.001, **options)
    late.wait(30)
    site.worker(**named())
    jobs = [canceled, late, *client.submit_many("double", [[[1.0]], [[REJECTS]]], **options)]

    assert [settled(job) for job in jobs] == 4 * [Delivery(state="delivered", attempts=1)]
    notifications = {
        post.status["id"]: Webhook(SECRET).verify(post.body, post.headers) for post in receiver.posts
    }
    for job, state in zip(jobs, ["canceled", "timed_out", "succeeded", "failed"], strict=True):
        status = {name: value for name, value in status_json(job.status()).items() if name != "deliveries"}
        assert notifications[job.id] == {
            "type": f"job.{state}",
            "timestamp": status["finished_at"],
            "data": status,
        }
        assert status["metadata"] == options["metadata"]
    with pytest.raises(WebhookVerificationError):
        Webhook(OTHER_SECRET).verify(receiver.posts[0].body, receiver.posts[0].headers)
    eventually(lambda: site.lasting_keys() == [])


def test_a_stalled_receiver_holds_up_neither_inference_nor_other_receivers(site):
    site.worker("--pool=prefork", "--concurrency=1", **named())
    slow, quick, client = site.enter_context(Receiver(stall)), site.enter_context(Receiver()), site.client()
    stuck = client.submit_many("double", [[[1.0]]] * (MAX_IN_FLIGHT + 10), webhook=slow.url)
    client.results(stuck, timeout=60)
    eventually(lambda: len(slow.posts) == MAX_IN_FLIGHT_PER_RECEIVER)

    assert settled(client.submit("double", [[1.0]], webhook=quick.url)).state == "delivered"
    assert len(slow.posts) == MAX_IN_FLIGHT_PER_RECEIVER
    slow.released.set()
    assert {settled(job) for job in stuck} == {Delivery(state="delivered", attempts=1)}
    assert sorted(post.status["id"] for post in slow.posts) == sorted(job.id for job in stuck)


def test_a_notification_outlives_a_worker_that_is_killed_while_posting_it(site, deliver):
    receiver = site.enter_context(Receiver(stall))
    worker = site.worker(lease_seconds=1, **named(timeout=2))
    job = site.client().submit("double", [[1.0]], webhook=receiver.url)
    eventually(lambda: receiver.posts)
    worker.kill()
    receiver.released.set()
    deliver(None)
    assert settled(job).state == "delivered"
    assert len(receiver.posts) > 1
    assert len({(post.headers["webhook-id"], post.body) for post in receiver.posts}) == 1


def test_a_failing_receiver_is_tried_again_until_it_recovers(deliver):
    with Receiver(500, lambda handler: None, 404, 200) as receiver:
        assert settled(deliver(receiver.url)) == Delivery(state="delivered", attempts=4)


def test_retry_after_delays_the_next_attempt(site, deliver):
    with Receiver(lambda handler: handler.reply(429, {"Retry-After": "900"})) as receiver:
        job = deliver(receiver.url)
        assert eventually(lambda: job.status().deliveries["webhook"].error) == "the receiver answered 429"
    ((_, due_ms),) = site.raw().zrange(site.key("outbox:webhook"), 0, -1, withscores=True)
    assert due_ms / 1000 >= job.status().finished_at.timestamp() + 899


def drip(handler):
    handler.wfile.write(b"HTTP/1.1 ")
    while not handler.server.released.is_set():
        handler.wfile.write(b" ")
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("answer", "attempts", "error"),
    [
        (503, 2, "the receiver answered 503"),
        (410, 1, "the receiver answered 410"),
        (lambda handler: handler.wfile.write(b"hunter2\r\n"), 2, "the receiver's answer is not HTTP"),
    ],
)
def test_giving_up_shows_the_cause_and_no_part_of_the_url(deliver, caplog, answer, attempts, error):
    with Receiver(answer) as receiver:
        job = deliver(receiver.url.replace("//", "//me:hunter2@") + "/hunter2?key=hunter2", retries=1)
        assert settled(job) == Delivery(state="failed", attempts=attempts, error=error)
    assert error in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize("answer", [stall, drip])
def test_the_timeout_bounds_the_whole_exchange(deliver, answer):
    with Receiver(answer) as receiver:
        job = deliver(receiver.url, retries=0, timeout=0.3)
        assert settled(job).error == "the receiver did not answer within 0.3 s"


def test_an_endless_body_is_not_read(deliver):
    def flood(handler):
        handler.reply(200)
        while True:
            handler.wfile.write(bytes(65536))

    with Receiver(flood) as receiver:
        assert settled(deliver(receiver.url)).state == "delivered"


def test_neither_a_redirect_nor_a_proxy_leads_elsewhere(site, deliver, monkeypatch):
    elsewhere = site.enter_context(Receiver())
    monkeypatch.setenv("http_proxy", elsewhere.url)
    monkeypatch.setenv("no_proxy", "")
    with Receiver(lambda handler: handler.reply(307, {"Location": elsewhere.url})) as receiver:
        assert "307, and redirects are not followed" in settled(deliver(receiver.url, retries=0)).error
    assert elsewhere.connections == 0


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
def test_loopback_is_refused_without_connecting_unless_allowed(deliver, host):
    with Receiver() as receiver:
        delivery = settled(deliver(f"http://{host}:{receiver.server_port}", allow=""))
    assert (delivery.state, delivery.attempts, receiver.connections) == ("failed", 1, 0)
    assert "TRITONQ_WEBHOOKS_ALLOW" in delivery.error


def test_with_no_secret_the_notification_waits_unsent(deliver):
    with Receiver() as receiver:
        job = deliver(receiver.url, secret="", backoff_base=60)
        assert "TRITONQ_WEBHOOKS_SECRET" in eventually(lambda: job.status().deliveries["webhook"].error)
    assert (job.status().deliveries["webhook"].state, receiver.connections) == ("pending", 0)


def test_during_a_rotation_either_secret_verifies(deliver):
    with Receiver() as receiver:
        job = deliver(receiver.url, secret=f"{SECRET}, {OTHER_SECRET}")
        (post,) = eventually(lambda: receiver.posts)
    for secret in (SECRET, OTHER_SECRET):
        assert Webhook(secret).verify(post.body, post.headers)["data"]["id"] == job.id


def test_the_urls_login_path_and_query_arrive(deliver):
    with Receiver() as receiver:
        settled(deliver(receiver.url.replace("//", "//me:p%40ss@") + "/zoë/a%2Fb?x=1&y=[2]#part"))
    (post,) = receiver.posts
    assert post.path == "/zo%C3%AB/a%2Fb?x=1&y=[2]"
    assert post.headers["Host"] == f"127.0.0.1:{receiver.server_port}"
    assert base64.b64decode(post.headers["Authorization"].removeprefix("Basic ")) == b"me:p@ss"


@pytest.mark.parametrize(
    ("name", "trusted", "state"),
    [("localhost", True, "delivered"), ("127.0.0.1", True, "failed"), ("localhost", False, "failed")],
)
def test_tls_is_checked_against_the_urls_name_not_the_address(deliver, tmp_path, name, trusted, state):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(tls)
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    with Receiver(tls=tls) as receiver:
        url = f"https://localhost:{receiver.server_port}"
        delivery = settled(deliver(url, retries=0, ca_file=ca_file if trusted else ""))
    assert delivery.state == state
    assert state == "delivered" or "certificate is not trusted" in delivery.error
