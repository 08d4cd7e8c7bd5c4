"""What `[models.NAME]` in the settings file does, seen from Triton's side."""

import time

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient, InferInput

from tests.deployment.mirror import mirror, seen
from tests.deployment.relay import Relay
from tests.models import MODELS, add_model
from tests.site import Site
from tests.waiting import eventually
from tritonq import JobFailed

QUEUEING = """dynamic_batching {
    priority_levels: 2 default_priority_level: 2
    default_queue_policy { allow_timeout_override: true default_timeout_microseconds: 600000000 }
}"""
SETTINGS = """
backoff_base = 0.01

[models.double]
batch_size = 3

[models.puppet]
retries = 2
request_timeout = 2

[models.batcher]
triton_url = "{gzip}"
triton_compression = "gzip"

[models.whole]
triton_url = "{deflate}"
triton_compression = "deflate"
triton_channel_args = {{ "grpc.primary_user_agent" = "our-own-agent" }}

[models.mirror]
triton_url = "{flaky}"
triton_keepalive = 1
request_timeout = 3600
triton_priority = 1
triton_queue_timeout = 0.25
load_on_demand = true

[models.broken]
triton_url = "{explicit}"
load_on_demand = true
"""


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, redis_server, triton):
    with Site(tmp_path_factory.mktemp("tuned"), redis_server.url, triton.url) as site:
        add_model(site.repository, "mirror", mirror(1, QUEUEING))
        add_model(site.repository, "broken", (None, MODELS["double"][1].replace("python", "abacus")))
        site.explicit = site.own_triton(args=["--model-control-mode=explicit", "--log-verbose=1"])
        site.triton_url = triton.url
        ports = {"gzip": triton.port, "deflate": triton.port, "flaky": site.explicit.port}
        site.relays = {name: site.enter_context(Relay(port)) for name, port in ports.items()}
        file = site.folder / "tritonq.toml"
        file.write_text(
            SETTINGS.format(explicit=site.explicit.url, **{k: v.url for k, v in site.relays.items()})
        )
        site.the_worker = site.worker(config=file)
        yield site


def test_batch_size(tuned, journal):
    tuned.client().infer("double", np.ones((7, 1), np.float32), parameters=journal.parameters(), timeout=60)
    assert sorted(len(call["rows"]) for call in journal.calls()) == [1, 3, 3]


def test_retries_and_the_timeout(tuned, journal):
    client = tuned.client()
    slow = client.submit("puppet", [[1.0]], parameters={"sleep": 60})
    eventually(lambda: "1 of 2: Triton gave no answer within 2 s" in (slow.status().detail or ""))
    slow.cancel()

    with pytest.raises(JobFailed, match="hiccuped"):
        client.infer("puppet", [[1.0]], parameters=journal.parameters(fail_first=99), timeout=60)
    assert len(journal.calls()) == 1 + 2 + 2, "a try, two retries, and two tries alone before the blame"


@pytest.mark.parametrize(("model", "compression"), [("batcher", "gzip"), ("whole", "deflate")])
def test_endpoints_and_compression(tuned, model, compression):
    rows, relay = np.ones((4, 250_000), np.float32), tuned.relays[compression]
    before = len(relay.sent)
    assert np.array_equal(tuned.client().infer(model, rows, timeout=60)["Y"], 2 * rows)
    assert 1000 < len(relay.sent) - before < rows.nbytes / 20
    assert (b"\x1f\x8b\x08\x00" in relay.sent) == (compression == "gzip")


def test_channel_arguments_lie_over_ours(tuned):
    """gRPC's own limit is 4 MiB."""
    rows = np.ones((2, 1_000_000), np.float32)
    assert tuned.client().infer("whole", rows, timeout=60)["Y"].shape == rows.shape
    assert b"our-own-agent" in tuned.relays["deflate"].sent
    assert b"our-own-agent" not in tuned.relays["gzip"].sent


def test_a_model_is_loaded_on_demand_and_again_after_an_unload(tuned, run):
    for _ in range(2):
        assert run(tuned.env(triton_url=tuned.explicit.url), "models", "unload", "mirror").code == 0
        assert seen(tuned.client().submit("mirror", [[0.0]]))["call"] == 0


def test_a_model_that_cannot_load_makes_its_jobs_wait_and_say_why(tuned):
    job = tuned.client().submit("broken", [[0.0]])
    eventually(lambda: "abacus" in (job.status().detail or ""))
    job.cancel()


def test_keepalive_finds_a_silent_connection(tuned, tmp_path):
    held = tmp_path / "held"
    job = tuned.client().submit("mirror", [[0.0]], parameters={"hold_while": str(held)})
    eventually(held.exists)
    tuned.relays["flaky"].fall_silent()
    eventually(lambda: job.status().detail or job.status().state == "queued")
    eventually(lambda: held.unlink(missing_ok=True) or job.status().state == "succeeded")


def test_tritons_own_priority_and_queue_timeout(tuned, tmp_path):
    client, held = tuned.client(), tmp_path / "held"
    first = client.submit("mirror", [[0.0]], parameters={"hold_while": str(held)})
    eventually(held.exists)
    with InferenceServerClient(tuned.explicit.url) as direct:
        # The batcher takes the first few requests out of its queue at once, and those never expire.
        filler = InferInput("X", [1, 2], "FP32").set_data_from_numpy(np.zeros((1, 2), np.float32))
        for _ in range(4):
            direct.async_infer("mirror", [filler], lambda result, error: None)
        eventually(lambda: "original shape: [1,2]" in tuned.explicit.log.read_text())
        behind = client.submit("mirror", [[0.0] * 3])
        eventually(lambda: "original shape: [1,3]" in tuned.explicit.log.read_text())
        time.sleep(0.25)  # The queue timeout itself. Triton looks at it only once the model is free.
        held.unlink()
        behind.wait(timeout=60)

    assert seen(first)["call"] < seen(behind)["call"]
    assert "priority: 1, timeout (us): 250000" in tuned.explicit.log.read_text()
    assert "Request timeout expired" in tuned.the_worker.log.read_text()


def test_dedicated_workers_get_their_models_jobs_even_those_that_came_before_any_worker(site, run):
    file = site.folder / "tritonq.toml"
    file.write_text('[models.double]\nqueue = "gpu"\n')
    client = site.client()
    early, other = client.submit("double", [[1.0]]), client.submit("puppet", [[1.0]])
    dedicated = site.worker("--queues=gpu", config=file)
    assert early.result(timeout=60)["Y"] == [[2.0]]
    assert other.status().state == "queued"
    assert "run `tritonq worker --queues default`" in run(site.env(), "doctor").out

    dedicated.stop()
    general = site.worker("--queues=default", config=file)
    late = client.submit("double", [[1.0]])
    assert other.result(timeout=60)["Y"] == client.infer("puppet", [[1.0]], timeout=60)["Y"]
    doctor = run(site.env(), "doctor")
    assert doctor.code == 1
    assert "no worker consumes queue 'gpu' (double), where 1 tasks wait" in doctor.out
    assert late.status().state == "queued"
    assert late.id not in general.log.read_text()
