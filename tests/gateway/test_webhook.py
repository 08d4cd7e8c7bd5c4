"""A webhook that is set over HTTP, delivered to a receiver that the test starts on loopback."""

import httpx
from standardwebhooks import Webhook

from tests.gateway.wire import fetch, submit
from tests.receiver import SECRET, Receiver
from tests.waiting import eventually


def test_a_notification_arrives_signed_and_leads_to_the_result(site):
    receiver = site.enter_context(Receiver())
    site.worker(webhooks_secret=SECRET, webhooks_allow="127.0.0.1")
    http = site.enter_context(httpx.Client(base_url=site.gateway().url, timeout=60, trust_env=False))

    job = submit(http, "double", webhook=f"{receiver.url}/done?token=hush", metadata={"album": 7})

    eventually(lambda: http.get(job).json()["deliveries"].get("webhook", {}).get("state") == "delivered")
    (post,) = receiver.posts
    notification = Webhook(SECRET).verify(post.body, post.headers)
    assert (post.path, notification["type"]) == ("/done?token=hush", "job.succeeded")
    assert notification["data"]["metadata"] == {"album": 7}
    assert fetch(http, f"/v2/jobs/{notification['data']['id']}")["outputs"][0]["array"].tolist() == [[2, 4]]
    assert "hush" not in http.get(job).text
