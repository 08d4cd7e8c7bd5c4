"""Discovery, `tritonq models`, `tritonq server` and `tritonq doctor` over HTTP."""

from multiprocessing.shared_memory import SharedMemory

import pytest
from tritonclient.grpc import InferenceServerClient

from tests.deployment import test_admin as admin
from tests.deployment.over_http.site import HttpSite
from tests.models import MODELS
from tests.rows import assert_doubled, numbered
from tests.waiting import eventually


@pytest.fixture(scope="module")
def pair(tmp_path_factory, redis_server):
    with HttpSite(tmp_path_factory.mktemp("pair"), redis_server.url, "") as site:
        args = ["--model-control-mode=explicit", f"--trace-config=triton,file={site.folder / 'trace'}"]
        site.servers = [site.own_triton("double", "quadruple", args=args, start=False) for _ in range(2)]
        site.urls = [server.url for server in site.start(*site.servers)]
        site.triton_url = ",".join(site.urls)
        yield site


ask = admin.ask
test_the_list = admin.test_a_bare_models_lists_every_replica
test_load_show_and_unload = admin.test_load_with_an_override_show_and_unload
test_dependents = admin.test_an_ensemble_can_take_its_steps_with_it
test_stats = admin.test_stats_count_what_triton_ran
test_loading_needs_explicit_mode = admin.test_loading_needs_explicit_mode
test_health_and_metadata = admin.test_health_and_metadata
test_trace_and_log_settings = admin.test_trace_and_log_settings_change_on_every_replica
test_a_models_trace_setting = admin.test_a_models_trace_setting_lies_over_the_servers
test_a_mistake_is_named = admin.test_a_mistake_is_named


def test_both_transports_give_the_same_answers(pair, triton, run):
    memory = SharedMemory(create=True, size=64)
    pair.callback(memory.unlink)
    with InferenceServerClient(pair.servers[0].grpc_url) as direct:
        direct.register_system_shared_memory("frames", f"/{memory.name}", 64)

    def answers(url, words):
        rows = run(pair.env(triton_url=url), *words, "--json").json
        assert rows
        assert all(row.pop("replica") == url and "error" not in row for row in rows)
        return rows

    for words in [["models"], ["models", "stats", "quadruple"], *(["models", "show", n] for n in MODELS)]:
        assert answers(triton.http_url, words) == answers(triton.url, words)
    for word in ("health", "metadata", "trace", "log", "shared-memory"):
        assert answers(pair.urls[0], ["server", word]) == answers(pair.servers[0].grpc_url, ["server", word])


def test_a_model_is_loaded_on_demand_and_the_catalog_follows(pair, ask):
    def ready():
        return {model.name for model in client.models() if model.ready}

    assert ask("models", "unload", "double").code == 0
    worker, client = pair.worker(load_on_demand=True), pair.client()
    assert_doubled(client.infer("double", numbered(3), timeout=30), numbered(3))
    eventually(lambda: ready() == {"double"})
    assert {*client.stats().replicas} == {*pair.urls}
    assert ask("models", "unload", "double").code == 0
    eventually(lambda: not ready())
    worker.kill()


def test_the_doctor_checks_the_models_and_warns_of_decoupled_ones(shared, run):
    findings = [each for each in run(shared.env(), "doctor", "--json").json if each["subject"] == "Triton"]
    sound = "\n".join(each["message"] for each in findings if each["level"] == "ok")
    assert f" at {shared.triton_url}\n" in sound
    assert "model 'double' version 1 is ready" in sound
    troubles = [(each["level"], each["message"].split(",")[0]) for each in findings if each["level"] != "ok"]
    assert ("warning", "model 'counter' is decoupled") in troubles
    assert all(message.endswith("is decoupled") for _, message in troubles)


def test_a_wrong_port_or_path_is_named(triton, site, run):
    def why(url):
        ran = run(site.env(triton_url=url), "server")
        assert ran.code == 1
        return ran.err

    assert "check triton_url's scheme and port" in why(f"http://{triton.url}")
    assert "404 Not Found for POST /v2/v2/models/" in why(f"{triton.http_url}/v2")
    assert "failed to connect" in why(triton.http_url.replace("http:", "https:"))
