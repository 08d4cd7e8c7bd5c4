"""`tritonq models` and `tritonq server`, across two replicas."""

import json
from multiprocessing.shared_memory import SharedMemory

import pytest
from tritonclient.grpc import InferenceServerClient

from tests.models import MODELS
from tests.site import Site
from tritonq_workers.devstack.ports import free_port
from tritonq_workers.ops.admin.output import show


@pytest.fixture(scope="module")
def pair(tmp_path_factory, redis_server):
    with Site(tmp_path_factory.mktemp("pair"), redis_server.url, "") as site:
        args = ["--model-control-mode=explicit", f"--trace-config=triton,file={site.folder / 'trace'}"]
        servers = [site.own_triton("double", "quadruple", args=args, start=False) for _ in range(2)]
        site.urls = [server.url for server in site.start(*servers)]
        site.triton_url = ",".join(site.urls)
        yield site


@pytest.fixture
def ask(pair, run):
    return lambda *words: run(pair.env(), *words)


def column(ran, name):
    assert ran.code == 0, ran.err
    return [row[name] for row in ran.json]


def test_a_bare_models_lists_every_replica(pair, ask):
    listed = ask("models", "--json").json
    assert [(row["replica"], row["model"]) for row in listed] == [
        (url, model) for url in pair.urls for model in ("double", "quadruple")
    ]
    header, *lines = ask("models").out.splitlines()
    assert header.split() == ["REPLICA", "MODEL", "VERSION", "STATE", "REASON"]
    assert [line.split()[:2] for line in lines] == [[row["replica"], row["model"]] for row in listed]
    assert ask("models", "list").out == ask("models").out


def test_load_with_an_override_show_and_unload(pair, ask, tmp_path):
    as_text, as_json = tmp_path / "config.pbtxt", tmp_path / "config.json"
    as_text.write_text(MODELS["double"][1].replace("max_batch_size: 64", "max_batch_size: 5"))
    assert column(ask("models", "load", "double", "--config", as_text, "--json"), "state") == ["ready"] * 2
    shown = ask("models", "show", "double").out
    assert shown.startswith(", ".join(pair.urls) + "\n"), "replicas that agree are shown once"
    assert "X FP32 [-1, -1]" in shown

    config = column(ask("models", "show", "double", "--version=1", "--json"), "config")[0]
    as_json.write_text(json.dumps(config | {"max_batch_size": 7}))
    assert ask("models", "load", "double", "--config", as_json, "--replica", pair.urls[1]).code == 0
    assert column(ask("models", "show", "double", "--json"), "max_batch_size") == [5, 7]
    assert ask("models", "load", "double", "--replica", pair.urls[0]).code == 0
    assert column(ask("models", "show", "double", "--json"), "max_batch_size") == [64, 7]

    assert column(ask("models", "unload", "double", "--json"), "reason") == ["unloaded"] * 2
    assert ask("models", "show", "double").code == 1


def test_an_ensemble_can_take_its_steps_with_it(pair, ask):
    one = ("--replica", pair.urls[0], "--json")
    assert ask("models", "load", "quadruple", *one).code == 0
    assert column(ask("models", *one), "state") == ["ready", "ready"]
    assert ask("models", "unload", "quadruple", "--dependents", *one).code == 0
    assert "ready" not in column(ask("models", *one), "state")


def test_stats_count_what_triton_ran(shared, client, run):
    def rows():
        return column(run(shared.env(), "models", "stats", "double", "--json"), "rows")[0]

    before = rows()
    client.infer("double", [[1.0]] * 3, timeout=60)
    assert rows() >= before + 3
    assert "quadruple" in run(shared.env(), "models", "stats").out


def test_a_models_own_endpoint_is_asked(pair, triton, run):
    env = pair.env(models={"text": {"triton_url": triton.url}})
    assert column(run(env, "models", "show", "text", "--json"), "replica") == [triton.url]
    assert column(run(env, "server", "metadata", "--json"), "replica") == [*pair.urls, triton.url]


def test_loading_needs_explicit_mode(site, run):
    ran = run(site.env(), "models", "load", "double")
    assert ran.code == 1
    assert "--model-control-mode=explicit" in ran.err


def test_a_replica_that_is_down_hides_no_other(pair, run):
    down = f"127.0.0.1:{free_port()}"
    ran = run(pair.env(triton_url=f"{down},{pair.urls[0]}"), "server", "health", "--json")
    assert ran.code == 1
    assert [(row["replica"], "error" in row) for row in ran.json] == [(down, True), (pair.urls[0], False)]
    assert f"Triton at {down}: down" in ran.err


def test_health_and_metadata(ask, shared, run):
    # The pair's readiness depends on what the other tests have unloaded.
    assert [row["live"] for row in ask("server", "--json").json] == [True, True]
    assert column(run(shared.env(), "server", "--json"), "ready") == [True]
    assert all("trace" in each for each in column(ask("server", "metadata", "--json"), "extensions"))


def test_trace_and_log_settings_change_on_every_replica(ask):
    assert ask("server", "trace", "trace_rate=7", "trace_level=TIMESTAMPS,TENSORS").code == 0
    assert column(ask("server", "trace", "--json"), "trace_rate") == ["7", "7"]
    assert ask("server", "log", "log_verbose_level=1", "log_info=false", "log_format=ISO8601").code == 0
    assert column(ask("server", "log", "--json"), "log_verbose_level") == [1, 1]
    assert column(ask("server", "log", "log_verbose_level=0", "--json"), "log_info") == [False, False]


def test_a_models_trace_setting_lies_over_the_servers(site, run):
    def rate(*words):
        return column(run(site.env(), "server", "trace", *words, "--json"), "trace_rate")

    assert rate("--model=text", "trace_rate=3") == ["3"] != rate()
    assert rate("--model=text", "trace_rate=") == rate()


def test_shared_memory_regions_are_listed(pair, ask):
    memory = SharedMemory(create=True, size=64)
    pair.callback(memory.unlink)
    with InferenceServerClient(pair.urls[0]) as direct:
        direct.register_system_shared_memory("[bold]frames", f"/{memory.name}", 64)
    assert column(ask("server", "shared-memory", "--json"), "bytes") == [64]
    assert "[bold]frames" in ask("server", "shared-memory").out


@pytest.mark.parametrize(
    ("words", "code", "says"),
    [
        (["models", "unload", "dubble"], 1, "did you mean 'double'"),
        (["models", "show", ""], 1, "has no model ''"),
        (["models", "load", "double", "--config", __file__], 2, "is no model configuration"),
        (["models", "load", "double", "--config", "/nowhere.pbtxt"], 2, "No such file"),
        (["models", "--replica", "127.0.0.1:1"], 2, "none of the replicas"),
        (["models", "--replica", "no port"], 2, "none of the replicas"),
        (["models", "--json", "stats"], 2, "after `stats`"),
        (["server", "log", "log_verbose=1"], 1, "did you mean 'log_verbose_level'"),
        (["server", "log", "log_verbose_level=-1"], 1, "whole number"),
        (["server", "log", "log_info=perhaps"], 1, "true or false"),
        (["server", "trace", "trace_rate"], 2, "NAME=VALUE"),
        (["server", "trace", "trace_rate=often"], 1, "trace_rate"),
        (["server", "trace", "trace_rate=\udcff"], 2, "NAME=VALUE"),
        (["server", "trace", "--model", "dubble"], 1, "did you mean 'double'"),
    ],
)
def test_a_mistake_is_named(ask, words, code, says):
    ran = ask(*words)
    assert (ran.code, ran.out) == (code, "")
    assert says in ran.err


@pytest.mark.parametrize("columns", [(), ("reason",)])
def test_tritons_text_stays_text(capsys, columns):
    show([{"replica": "triton:8001", "reason": "[red]:smile:\x1b[2J\n"}], False, *columns)
    assert "[red]:smile:\\x1b[2J\\n" in capsys.readouterr().out
