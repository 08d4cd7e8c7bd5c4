"""A Triton behind an ingress with mutual TLS and a path prefix, and the pages that an ingress gives."""

import json
import ssl
import threading
import time

import numpy as np
import pytest
import trustme

from tests.deployment.mirror import mirror, seen
from tests.deployment.over_http.ingress import Ingress, Page
from tests.deployment.over_http.site import HttpSite
from tests.models import KILLS_TRITON, add_model
from tests.rows import assert_doubled, numbered
from tests.waiting import eventually
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.failures import Cause, TritonError
from tritonq_workers.triton.http.transport import HttpTransport
from tritonq_workers.triton.transport import InferRequest
from tritonq_workers.triton_url import TritonUrl

TRITON_ARGS = [
    "--http-header-forward-pattern=authorization|x-.*",
    "--http-restricted-api=inference,model-repository:triton-key=hunter2",
]


@pytest.fixture(scope="module")
def secure(tmp_path_factory, redis_server, pems):
    """Its worker has no retries, so a page that counted against a row would show."""
    with HttpSite(tmp_path_factory.mktemp("ingress"), redis_server.url, "") as site:
        add_model(site.repository, "mirror", mirror())
        add_model(site.repository, "stats", mirror())
        site.triton = site.own_triton("double", "puppet", "whole", "named_sum", args=TRITON_ARGS)
        authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("localhost").configure_cert(tls)
        authority.cert_pem.write_to_path(site.folder / "ca")
        tls.load_verify_locations(pems.ca)
        tls.verify_mode = ssl.CERT_REQUIRED
        site.ingress = site.enter_context(Ingress(site.triton.http_port, "/gpu/triton", tls))
        site.triton_url, site.token = f"{site.ingress.url}/", site.folder / "token"
        site.token.write_text("hunter-first\n")
        site.settings = {
            "triton_ca_file": site.folder / "ca",
            "triton_cert_file": pems.cert,
            "triton_key_file": pems.key,
            "triton_headers": {"Triton-Key": "hunter2", "X-Team": "search"},
            "triton_token_file": site.token,
        }
        models = {"puppet": {"triton_compression": "gzip"}, "whole": {"triton_compression": "deflate"}}
        site.the_worker = site.worker("--loglevel=DEBUG", **site.settings, retries=0, models=models)
        yield site
        assert "hunter" not in site.the_worker.log.read_text()


@pytest.fixture(scope="module")
def client(secure):
    return secure.client()


@pytest.fixture
def ingress(secure):
    secure.ingress.seen.clear()
    yield secure.ingress
    secure.ingress.rule = lambda request: None


def detail(job):
    return job.status().detail or ""


def test_the_ingress_gets_its_name_its_prefix_and_our_headers(client, ingress):
    told = {"yes": True, "least": -(2**63), "most": 2**63 - 1, "half": 0.5, "one": 1.0, "text": 'é"\n🙂'}
    got = seen(client.submit("mirror", [[0.0]], parameters=told))
    assert {name: got[name] for name in told} == told
    assert (got["x-team"], type(got["one"])) == ("search", float)
    (request,) = ingress.inferences()
    assert request.path == "/gpu/triton/v2/models/mirror/versions/1/infer"
    assert (request.headers["host"], ingress.server_names) == (f"localhost:{ingress.port}", {"localhost"})
    eventually(lambda: [*client.stats().replicas] == [f"{ingress.url}#127.0.0.1"])


def test_a_rotated_token_is_sent(secure, client):
    secure.token.write_text("hunter-second")
    eventually(lambda: seen(client.submit("mirror", [[0.0]]))["authorization"] == "Bearer hunter-second")


@pytest.mark.parametrize(("model", "compression"), [("puppet", "gzip"), ("whole", "deflate")])
def test_compression(client, ingress, model, compression):
    ones = np.ones((4, 250_000), np.float32)
    for x in (ones, np.random.default_rng(0).random((4, 100_000), np.float32)):
        assert_doubled(client.infer(model, x, timeout=30), x)
    request = ingress.inferences()[0]
    assert request.headers["content-encoding"] == request.headers["accept-encoding"] == compression
    assert len(request.body) < ones.nbytes / 20


def test_a_sequences_steps_share_a_header_for_a_load_balancer(client, ingress):
    options = {"sequence_ids": ["a", "b"] * 2}
    assert client.infer("named_sum", [1, 2, 3, 4], timeout=30, **options)["Y"].ravel().tolist() == [
        1,
        2,
        4,
        6,
    ]
    labels = [request.headers["tritonq-sequence-id"] for request in ingress.inferences()]
    assert len(labels) >= 2 * len(set(labels)) >= 4


@pytest.mark.parametrize(
    ("page", "says"),
    [
        (Page(502), "HTTP 502 Bad Gateway for POST /gpu/triton/v2/models/double/"),
        (Page(503, b"no healthy upstream"), "(no healthy upstream)"),
        (Page(504), "HTTP 504"),
        (Page(429, b'{"error": "slow down"}'), "slow down"),
        (Page(500), "HTTP 500"),
        (Page(400), "HTTP 400"),
        (Page(404), "the proxy's routes"),
        (Page(401, b"hunter2 has expired"), "(*** has expired): check triton_token_file"),
        (Page(307, headers=(("Location", "/login?code=hunter"),)), "redirects to /login,"),
        (Page(200), "not in Triton's form"),
    ],
    ids=lambda each: getattr(each, "status", ""),
)
def test_a_page_makes_a_job_wait_and_say_why_and_blames_no_row(client, ingress, page, says):
    ingress.rule = lambda request: request.is_inference and page
    job = client.submit("double", numbered(2), on_row_error="skip")
    eventually(lambda: says in detail(job) and "cannot take the call now" in detail(job))
    eventually(lambda: len(ingress.inferences()) >= 3)
    ingress.rule = lambda request: None
    assert_doubled(job.result(30), numbered(2))


@pytest.mark.parametrize("status", [502, 504, 404])
def test_jobs_wait_while_the_ingress_has_no_triton(client, ingress, status):
    ingress.rule = lambda request: Page(status)
    job = client.submit("double", numbered(2))
    eventually(lambda: f"HTTP {status}" in detail(job))
    eventually(lambda: not any(replica.up for replica in client.stats().replicas.values()))
    ingress.rule = lambda request: None
    assert_doubled(job.result(30), numbered(2))


def test_chunks_are_halved_to_fit_the_ingress_and_a_row_that_cannot_is_named(client, ingress):
    ingress.rule = lambda request: len(request.body) > 20_000 and Page(413)
    x = numbered(100, width=500)
    assert_doubled(client.infer("double", x, timeout=30), x)
    error = client.submit("double", numbered(1, width=6000)).wait(30).error
    assert error.message.startswith("row 0: HTTP 413")
    assert "raise the proxy's limit" in error.message


def test_rows_go_alone_when_a_chunk_outlasts_the_ingress(client, ingress):
    def times_out(request):
        if request.is_inference and b'"shape":[3,' in request.body:
            time.sleep(1.1)
            return Page(504)
        return None

    ingress.rule = times_out
    assert_doubled(client.infer("double", numbered(3), timeout=30), numbered(3))


def test_cancel_frees_the_worker_while_triton_goes_on(secure, client, tmp_path):
    held = tmp_path / "held"
    job = client.submit("mirror", [[0.0]], parameters={"hold_while": str(held)})
    eventually(held.exists)
    job.cancel()
    eventually(lambda: job.id in secure.the_worker.log.read_text())
    held.unlink()


def test_a_jobs_model_name_reaches_no_other_path(client, ingress):
    for name in ("..", "../repository/index?", "double/config#", "%2e%2e"):
        assert client.submit(name, [[1.0]]).wait(30).error.code == "model_not_found"
    assert not [each for each in ingress.seen if ".." in each.path or "%" in each.path]
    job = client.submit("stats", [[1.0]])
    eventually(lambda: "rename it, or reach Triton over gRPC" in detail(job))
    job.cancel()


def test_a_server_or_client_that_cannot_prove_itself_is_turned_away(secure, pems, run):
    def health(*without, **changes):
        settings = {name: value for name, value in secure.settings.items() if name not in without}
        return run(secure.env(**settings | changes), "server", "health", "--json")

    by_ip = secure.triton_url.replace("localhost", "127.0.0.1")
    assert health().code == 0
    assert health("triton_cert_file", "triton_key_file").code == 1
    assert "CERTIFICATE_VERIFY_FAILED" in health("triton_ca_file").err
    assert "CERTIFICATE_VERIFY_FAILED" in health(triton_ca_file=pems.other_ca).err
    assert "CERTIFICATE_VERIFY_FAILED" in health(triton_url=by_ip).err
    assert health(triton_url=by_ip, triton_headers={"Host": "localhost"}).code == 0
    assert f"triton_ca_file ({pems.key})" in health(triton_ca_file=pems.key).err


def test_the_commands_use_the_same_settings(secure, run):
    env = secure.env(**secure.settings)
    for replica in (secure.triton_url, f"{secure.ingress.url}#127.0.0.1"):
        assert run(env, "models", "show", "mirror", "--replica", replica, "--json").json[0]["versions"] == [
            "1"
        ]
    doctor = run(env, "doctor")
    assert "model 'mirror' version 1 is ready" in doctor.out
    assert "hunter" not in doctor.out
    refused = run(secure.env(**secure.settings | {"triton_headers": {}}), "models")
    assert (refused.code, "expecting header 'triton-key'" in refused.err) == (1, True)


def test_two_paths_of_one_ingress_are_two_replicas(secure, run):
    env = secure.env(**secure.settings, triton_url=f"{secure.ingress.url},{secure.ingress.url}-2")
    assert ["error" in row for row in run(env, "server", "--json").json] == [False, True]


def test_waiting_calls_need_no_thread_and_end_with_their_transport(secure, tmp_path):
    settings, held = ModelSettings(triton_headers={"triton-key": "hunter2"}), tmp_path / "held"
    transport = HttpTransport(TritonUrl.parse(secure.triton.url), "127.0.0.1", settings)
    assert transport.manage("ServerLive", {}, 30).result().live
    threads = set(threading.enumerate())
    request = InferRequest("mirror", "1", (), {}, inputs=[{"X": numbered(1)}])
    first = transport.infer(request._replace(parameters={"hold_while": str(held)}), 60)
    eventually(held.exists)
    canceled, late, *waiting = [transport.infer(request, timeout) for timeout in (60, 0.05, *[60] * 150)]
    canceled.cancel()
    eventually(late.done)
    assert not [each for each in set(threading.enumerate()) - threads if "process_request" not in each.name]
    held.unlink()
    assert (
        len({json.loads(each.result().outputs["SEEN"].item())["call"] for each in [first, *waiting]}) == 151
    )

    cut = transport.infer(request._replace(parameters={"hold_while": str(held)}), 60)
    eventually(held.exists)
    transport.close()
    after = [transport.infer(request, 60), transport.manage("ServerLive", {}, 60)]
    causes = []
    for call in (canceled, late, cut, *after):
        with pytest.raises(TritonError) as raised:
            call.result()
        causes.append(raised.value.failure.cause)
    held.unlink()
    assert causes == [Cause.BUSY, Cause.TIMEOUT, *[Cause.OUTAGE] * 3]


def test_a_502_from_a_triton_that_died_counts_as_a_crash(secure, client):
    """This is the last test, because it leaves Triton dead."""
    job = client.submit("double", numbered(1, KILLS_TRITON))
    eventually(lambda: "process died (HTTP 502" in secure.the_worker.log.read_text())
    job.cancel()
