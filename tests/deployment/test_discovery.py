"""How workers learn of models: what it costs, and the models that Triton's index does not show."""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient

from tests.models import HERE, MODELS, add_model, puppet
from tests.rows import assert_doubled, numbered
from tests.site import Site
from tests.waiting import eventually
from tritonq.core.settings import ClientSettings
from tritonq.store import catalog
from tritonq.store.catalog import Candidate
from tritonq.store.connection import Connection
from tritonq_workers.devstack.ports import free_port
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.pool import ReplicaPool

EXPLICIT = ["--model-control-mode=explicit", "--load-model=double"]


def ready(client):
    return {model.name for model in client.models() if model.ready}


def calls(triton, method):
    """How many such calls have reached a Triton that runs with --log-verbose=1."""
    return len(re.findall(rf"Process for {method}, rpc_ok=1, \d+ step START", triton.log.read_text()))


def leader(site):
    raw = site.raw()
    return [raw.get(key) for key in raw.scan_iter(site.key("discovery:leader:*"))]


def load_from_files(admin, name):
    tensor = {"data_type": "TYPE_FP32", "dims": [-1]}
    config = {"backend": "python", "max_batch_size": 4, "instance_group": [{"kind": "KIND_CPU"}]}
    config |= {"input": [{"name": "X", **tensor}], "output": [{"name": "Y", **tensor}]}
    files = {"file:1/model.py": (HERE / "puppet.py").read_bytes()}
    admin.load_model(name, headers={"triton-grpc-protocol-key": "k"}, config=json.dumps(config), files=files)


def test_idle_workers_cost_no_more_with_200_models_than_with_2(site):
    site.own_redis()
    triton = site.own_triton("double", args=[*EXPLICIT, "--log-verbose=1"])
    admin, client, raw = site.enter_context(InferenceServerClient(triton.url)), site.client(), site.raw()
    names = [f"ensemble-{number}" for number in range(199)]
    for name in names:
        add_model(site.repository, name, MODELS["quadruple"])
    admin.load_model(names[0])
    site.workers(3)

    def commands_per_second():
        before, started_at = raw.info("stats")["total_commands_processed"], time.monotonic()
        time.sleep(3)
        return (raw.info("stats")["total_commands_processed"] - before) / (time.monotonic() - started_at)

    eventually(lambda: len(ready(client)) == 2)
    with_two = commands_per_second()
    for name in names[1:]:
        admin.load_model(name)
    eventually(lambda: len(ready(client)) == 200, every=0.2)
    configs = calls(triton, "ModelConfig")
    assert with_two < 1000
    assert commands_per_second() < 1.5 * with_two
    assert calls(triton, "ModelConfig") - configs < 30
    assert calls(triton, "RepositoryIndex") == 1

    assert client.infer(names[-1], [[1.0]], timeout=30)["Y"] == 4
    admin.unload_model(names[100])
    eventually(lambda: names[100] not in ready(client), timeout=15, every=0.2)
    eventually(lambda: names[100] not in client.stats().replicas[triton.url].models, every=0.2)
    assert calls(triton, "RepositoryIndex") == 1

    raw.delete(site.key("catalogue"), site.key("about"))
    eventually(lambda: len(ready(client)) == 199, timeout=15, every=0.2)


def slow_down_listing(repository, seconds):
    """Fills a repository with links to a file, which the kernel takes milliseconds each to follow."""
    target = repository.parent / "file"
    target.touch()
    for number in range(30):
        link = repository.parent / f"link-{number}"
        link.symlink_to("./" * 2000 + target.name)
        target = link
    each = min(timed(target.stat) for _ in range(1000))  # Enough to outlast a slow moment of the machine.
    for number in range(int(seconds / each)):
        (repository / f"entry-{number}").symlink_to(target)


def timed(function):
    started_at = time.monotonic()
    function()
    return time.monotonic() - started_at


def test_a_slow_index_is_no_outage(site, journal):
    triton = site.own_triton("double", args=[*EXPLICIT, "--log-verbose=1"])
    worker, client = site.worker(), site.client()
    assert_doubled(client.infer("double", numbered(1), timeout=30), numbered(1))
    slow_down_listing(site.repository, seconds=5)

    with InferenceServerClient(triton.url) as other, ThreadPoolExecutor(1) as thread:
        listing = thread.submit(other.get_model_repository_index)
        eventually(lambda: calls(triton, "RepositoryIndex") == 2)
        jobs = 0
        while not listing.done():
            client.infer("double", numbered(1), parameters=journal.parameters(sleep=0.1), timeout=30)
            jobs += 1
            assert client.stats().replicas[triton.url].up
            assert ready(client) == {"double"}
    assert len(journal.calls()) == jobs > 5
    assert "waiting" not in worker.log.read_text()


def test_another_worker_takes_over(site):
    triton = site.own_triton("double", "puppet", args=EXPLICIT)
    first, client = site.worker(), site.client()
    site.worker()
    elected = leader(site)
    first.kill()
    with InferenceServerClient(triton.url) as admin:
        admin.load_model("puppet")
    eventually(lambda: ready(client) == {"double", "puppet"})
    assert leader(site) != elected


def test_the_process_that_reaches_the_most_replicas_leads(site):
    redis = Connection(ClientSettings(redis_url=site.redis_url, namespace=site.namespace))

    def stand(name, replicas_up, used=()):
        return catalog.elect(redis, Candidate(name, "pool", replicas_up, "settings", 0, list(used)))

    assert stand("cut off", 0).is_new
    assert stand("first", 2).is_new
    assert stand("cut off", 0) is stand("second", 2, used=["double"]) is None
    assert [stand("first", 2).used for _ in range(2)] == [["double"], []]
    assert site.lasting_keys() == []


def test_a_rolling_change_moves_a_model_to_its_new_queue_once(site):
    raw = site.raw()

    def routes():
        """Every queue that the model has for more than two steps of every worker."""
        seen, until = set(), time.monotonic() + 2.2
        while time.monotonic() < until:
            seen.add(json.loads(raw.hget(site.key("catalogue"), "double"))["queue"])
            time.sleep(0.01)
        return seen

    # With another address, both workers lead a pool that has the model.
    site.worker(models={"double": {"queue": "old"}})
    moved = {"queue": "new", "triton_url": f"{site.triton_url},127.0.0.1:{free_port()}"}
    new = site.worker(models={"double": moved})
    assert routes() == {"new"}
    raw.hset(site.key("catalogue"), "stray", '{"queue": "default"}')  # Makes both compare the catalog anew.
    assert routes() == {"new"}
    assert_doubled(site.client().infer("double", numbered(1), timeout=30), numbered(1))
    new.kill()
    eventually(lambda: b'"old"' in raw.hget(site.key("catalogue"), "double"), timeout=20)


@pytest.fixture(scope="module", params=["", "statistics", "statistics,model-repository", "metadata,health"])
def restricted(request, tmp_path_factory, redis_server):
    """Two workers that may not use some of Triton's protocols. The first leads, and gets no jobs."""
    with Site(tmp_path_factory.mktemp("restricted"), redis_server.url, "") as site:
        keyed = [f"--grpc-restricted-protocol={request.param}:key=k"] if request.param else []
        site.triton = site.own_triton("double", args=[*EXPLICIT, *keyed])
        site.worker("--queues=other")
        site.worker()
        yield site


def test_models_that_the_index_omits_run_at_once_and_are_listed(restricted):
    client = restricted.client()
    with InferenceServerClient(restricted.triton.url) as admin:
        load_from_files(admin, "pushed")
    shutil.rmtree(restricted.repository / "double")
    for name in ("pushed", "double"):
        assert_doubled(client.infer(name, numbered(10), timeout=30), numbered(10))
    eventually(lambda: ready(client) == {"double", "pushed"})
    entry = json.loads(restricted.raw().hget(restricted.key("catalogue"), "pushed"))
    assert (entry["max_batch_size"], entry["fewest"]) == (4, 3)


def test_the_commands_know_a_model_that_the_index_omits_and_it_leaves_when_unloaded(site, run):
    triton = site.own_triton("double", args=EXPLICIT)
    site.worker()
    client = site.client()
    with InferenceServerClient(triton.url) as admin:
        load_from_files(admin, "pushed")
    eventually(lambda: "pushed" in ready(client))
    listed = [(row["model"], row["state"]) for row in run(site.env(), "models", "--json").json]
    assert listed == [("double", "ready"), ("pushed", "ready")]
    assert run(site.env(), "models", "show", "pushed", "--json").json[0]["max_batch_size"] == 4
    assert "model 'pushed' version 1 is ready" in run(site.env(), "doctor").out

    assert run(site.env(), "models", "unload", "pushed").code == 0
    eventually(lambda: [model.name for model in client.models()] == ["double"])
    assert client.submit("pushed", numbered(1)).wait(30).error.code == "model_not_found"


def test_ensembles_run_under_model_namespacing(site, run):
    other = site.folder / "other"
    add_model(other, "double", puppet(64), version=2)
    add_model(other, "ninefold", MODELS["quadruple"])
    site.own_triton("double", "quadruple", args=["--model-namespacing=true", f"--model-repository={other}"])
    site.worker()
    client, x = site.client(), numbered(100)
    np.testing.assert_array_equal(client.infer("quadruple", x, timeout=30)["Y"], 4 * x)
    np.testing.assert_array_equal(client.infer("ninefold", x, timeout=30)["Y"], 9 * x)
    error = client.submit("double", x).wait(30).error
    assert (error.code, "several namespaces" in error.message) == ("model_not_found", True)
    eventually(lambda: ready(client) == {"quadruple", "ninefold"})
    doctor = run(site.env(), "doctor")
    assert (doctor.code, "model 'ninefold' version 1 is ready" in doctor.out) == (0, True), doctor.out


def test_models_whose_settings_differ_only_in_a_secret_are_both_listed(site):
    site.worker(models={name: {"triton_headers": {"authorization": name}} for name in ("double", "text")})
    client = site.client()
    eventually(lambda: {"double", "text"} <= ready(client))


@pytest.mark.parametrize(("url", "is_shared"), [("127.0.0.1:1", False), ("triton.invalid:1", True)])
def test_hosts_share_an_election_unless_the_address_is_loopback(monkeypatch, url, is_shared):
    here = ReplicaPool(ModelSettings(triton_url=url)).name
    monkeypatch.setattr("socket.gethostname", lambda: "another-host")
    assert (ReplicaPool(ModelSettings(triton_url=url)).name == here) == is_shared
