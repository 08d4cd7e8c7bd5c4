"""TLS, mutual TLS, headers and tokens, against Tritons that insist on them."""

import numpy as np
import pytest

from tests.deployment.mirror import FORWARD_HEADERS, mirror, seen
from tests.models import add_model
from tests.site import Site
from tests.waiting import eventually

KEY = "triton-grpc-protocol-key"


@pytest.fixture(scope="module")
def secure(tmp_path_factory, redis_server, pems):
    """`double` is behind TLS. The other models are behind mutual TLS, and a key for all but health."""
    with Site(tmp_path_factory.mktemp("secure"), redis_server.url, "") as site:
        tls = [
            "--grpc-use-ssl=1",
            f"--grpc-server-cert={pems.server_cert}",
            f"--grpc-server-key={pems.server_key}",
        ]
        mutual = [*tls[1:], "--grpc-use-ssl-mutual=1", f"--grpc-root-cert={pems.ca}", FORWARD_HEADERS]
        restricted = "--grpc-restricted-protocol=inference,model-repository:key=hunter2"
        add_model(site.repository, "mirror", mirror())
        one_way = site.own_triton("double", "counter", args=[*tls, *only("double")], start=False)
        strict = site.own_triton(args=[*mutual, restricted, *only("mirror", "counter")], start=False)
        site.start(one_way, strict)
        site.one_way_url, site.token = one_way.url, site.folder / "token"
        site.token.write_text("hunter-first\n")
        site.settings = {
            "triton_ca_file": pems.ca,
            "triton_cert_file": pems.cert,
            "triton_key_file": pems.key,
            "triton_headers": {KEY: "hunter2", "X-Team": "search"},
            "triton_token_file": site.token,
        }
        own = {"triton_url": one_way.url, "triton_cert_file": None, "triton_key_file": None}
        site.the_worker = site.worker("--loglevel=DEBUG", **site.settings, models={"double": own})
        yield site
        assert "hunter" not in site.the_worker.log.read_text()


def only(*models):
    return ["--model-control-mode=explicit", *(f"--load-model={model}" for model in models)]


def test_tls(secure):
    assert secure.client().infer("double", [[3.0]], timeout=60)["Y"] == [[6.0]]


def test_mutual_tls_and_headers_serve_calls_and_streams(secure):
    client = secure.client()
    assert seen(client.submit("mirror", [[0.0]]))["x-team"] == "search"
    assert len(client.infer("counter", np.int32([[3]]), timeout=60).responses[0]) == 3


def test_a_rotated_token_is_sent_and_a_missing_file_leaves_the_last_one(secure):
    client = secure.client()

    def sent():
        return seen(client.submit("mirror", [[0.0]]))["authorization"]

    assert sent() == "Bearer hunter-first"
    secure.token.write_text("hunter-second")
    eventually(lambda: sent() == "Bearer hunter-second", every=0.1)

    secure.token.unlink()
    eventually(lambda: "holds no token" in secure.the_worker.log.read_text())
    assert sent() == "Bearer hunter-second"
    secure.token.write_text("hunter-third")


def test_a_wrong_key_makes_jobs_wait_and_say_why(secure, site):
    site.triton_url = secure.triton_url
    worker = site.worker(**secure.settings | {"triton_headers": {KEY: "hunter-wrong"}})
    job = site.client().submit("mirror", [[0.0]])
    eventually(lambda: f"expecting header '{KEY}'" in (job.status().detail or ""))
    worker.stop()
    site.worker(**secure.settings)
    assert seen(job)["x-team"] == "search"
    assert "hunter" not in worker.log.read_text()


def test_the_commands_use_the_same_settings(secure, run):
    env = secure.env(**secure.settings)
    assert run(env, "models", "show", "mirror", "--json").json[0]["versions"] == ["1"]
    doctor = run(env, "doctor")
    assert "model 'mirror' version 1 is ready" in doctor.out
    assert "hunter" not in doctor.out

    refused = run(secure.env(**secure.settings | {"triton_headers": {}}), "models")
    assert refused.code == 1
    assert KEY in refused.err


def test_a_server_or_client_that_cannot_prove_itself_is_turned_away(secure, pems, run):
    def health(url, **settings):
        return run(secure.env(triton_url=url, **settings), "server", "health")

    by_name = secure.one_way_url.replace("127.0.0.1", "localhost")
    assert health(secure.one_way_url, triton_ca_file=pems.ca).code == 0
    assert health(secure.one_way_url).code == 1
    assert health(secure.triton_url, triton_ca_file=pems.ca).code == 1
    assert "CERTIFICATE_VERIFY_FAILED" in health(secure.one_way_url, triton_ca_file=pems.other_ca).err
    assert "CERTIFICATE_VERIFY_FAILED" in health(secure.one_way_url, triton_tls=True).err
    assert health(by_name, triton_ca_file=pems.ca).code == 1
    override = {"grpc.ssl_target_name_override": "127.0.0.1"}
    assert health(by_name, triton_ca_file=pems.ca, triton_channel_args=override).code == 0


def test_a_file_that_is_no_certificate_is_named(secure, pems, run):
    ran = run(secure.env(triton_url=secure.one_way_url, triton_ca_file=pems.key), "server")
    assert ran.code == 1
    assert f"triton_ca_file ({pems.key})" in ran.err
