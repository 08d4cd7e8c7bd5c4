"""Tensors go through shared memory where Triton can open it, and no fault of it changes a result."""

import json
import os
import re
import signal
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpc

from tests.fragile import HANGS
from tests.models import MODELS, REJECTS, add_model, config, puppet, tensor
from tests.rows import assert_doubled, numbered
from tests.site import Site
from tests.waiting import eventually
from tritonq_workers.devstack.services import Worker
from tritonq_workers.devstack.triton import TritonServer

WIDTH = 2048
FIXED = puppet(16, dims=[WIDTH])
MIXED = config(
    16,
    [tensor("X", "FP32", [WIDTH]), tensor("TEXT", "BYTES", [1])],
    [
        tensor("FIXED", "FP32", [WIDTH]),
        tensor("SOME", "FP32", [-1]),
        tensor("TEXT_OUT", "BYTES", [1]),
        tensor("SMALL", "INT32", [1]),
    ],
)
OURS = dict.fromkeys(("fixed", "plain", "wider", "shorter"), FIXED) | {
    "fragile": ("fragile.py", FIXED[1]),
    "any_width": puppet(20),
    "mixed": ("mixed.py", MIXED),
}


class TritonInAContainer(TritonServer):
    """Has a /dev/shm of its own, of Docker's default size."""

    def _command(self):
        command, env = super()._command()
        mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
        return ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", *command], env


class WorkerInTheContainer(Worker):
    def __init__(self, triton, *args):
        super().__init__(*args)
        self._enter = ["nsenter", f"--target={triton.pid}", "--user", "--mount", "--preserve-credentials"]

    def _command(self):
        command, env = super()._command()
        return [*self._enter, *command], env


@pytest.fixture(scope="module")
def rig(tmp_path_factory, redis_server):
    folder = tmp_path_factory.mktemp("shared-memory")
    for name, model in (OURS | {"echo": MODELS["echo"]}).items():
        add_model(folder / "all", name, model)
    add_model(folder / "one", "fixed", FIXED)
    with Site(folder, redis_server.url, None) as site:
        local, second, elsewhere, refusing = site.start(
            TritonServer(folder / "all", folder),
            TritonServer(folder / "one", folder),
            TritonInAContainer(folder / "one", folder),
            TritonServer(
                folder / "one", folder, args=["--grpc-restricted-protocol=shared-memory:key=secret"]
            ),
        )
        site.triton_url = local.url
        worker = site.worker(models={"plain": {"triton_shared_memory": False}}, backoff_base=0.01)
        site.callback(worker.stop)
        others = {"second": second, "elsewhere": elsewhere, "refusing": refusing}
        yield SimpleNamespace(site=site, client=site.client(), worker=worker, local=local, **others)


def wide(count, first=0, **special):
    return numbered(count, first, WIDTH, **special)


def calls(site, model):
    """Returns how many calls were answered, and how many through shared memory, once all tasks have ended."""
    raw = site.raw()
    eventually(lambda: not raw.zcard(site.key("leases")))
    counts = raw.hmget(site.key(f"totals:{model}"), "chunks", "shared_memory_chunks")
    return np.array([int(count or 0) for count in counts])


def added_calls(rig, model, x, **options):
    before = calls(rig.site, model)
    assert_doubled(rig.client.infer(model, x, timeout=60, **options), x)
    return tuple(calls(rig.site, model) - before)


def regions(triton):
    with grpc.InferenceServerClient(triton.url) as direct:
        return set(direct.get_system_shared_memory_status().regions)


def files_of(worker):
    processes = [process := psutil.Process(worker.pid), *process.children()]
    paths = {Path(each.path) for process in processes for each in process.memory_maps()}
    return {path for path in paths if path.match("/dev/shm/tritonq-*") and path.exists()}


def test_large_calls_use_it_and_small_ones_do_not(rig):
    assert added_calls(rig, "fixed", wide(640)) == (40, 40)
    assert added_calls(rig, "fixed", wide(1)) == (1, 0)
    assert added_calls(rig, "plain", wide(64)) == (4, 0)


def test_only_the_workers_user_can_open_the_region_and_it_takes_only_the_memory_in_use(rig):
    assert added_calls(rig, "fixed", wide(2048), batch_size=4) == (512, 512)
    (file,) = files_of(rig.worker)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert 0 < 512 * file.stat().st_blocks < wide(2048).nbytes * 1.5


@pytest.mark.parametrize(
    "options", [{}, {"outputs": ["SOME", "FIXED"]}, {"outputs": ["SOME"]}, {"parameters": {"omit": True}}]
)
def test_outputs_of_known_and_unknown_size_are_those_of_a_direct_call(rig, options):
    given = {"X": wide(16), "TEXT": np.array([[b"\0" * n] for n in range(16)], object)}
    inputs = [
        grpc.InferInput(name, array.shape, kind).set_data_from_numpy(array)
        for (name, array), kind in zip(given.items(), ("FP32", "BYTES"), strict=True)
    ]
    asked = [grpc.InferRequestedOutput(name) for name in options.get("outputs", ())]
    with grpc.InferenceServerClient(rig.local.url) as direct:
        expected = direct.infer("mixed", inputs, outputs=asked, parameters=options.get("parameters"))
    before = calls(rig.site, "mixed")
    result = rig.client.infer("mixed", given, timeout=60, **options)
    assert tuple(calls(rig.site, "mixed") - before) == (1, 1)
    assert list(result) == [output.name for output in expected.get_response().outputs]
    for name in result:
        np.testing.assert_array_equal(result[name], expected.as_numpy(name), strict=True)


def test_inputs_of_each_size_of_element_arrive_whole(rig):
    kinds = {"BOOL": bool, "INT8": np.int8, "FP16": np.float16, "INT64": np.int64, "BF16": "bfloat16"}
    given = {f"IN_{name}": np.arange(3 * 1001).reshape(3, -1).astype(kind) for name, kind in kinds.items()}
    result = rig.client.infer("echo", given, timeout=60)
    for name, array in given.items():
        np.testing.assert_array_equal(result[name.replace("IN_", "OUT_")], array, strict=True)
    assert tuple(calls(rig.site, "echo")) == (1, 1)


def test_an_output_larger_than_declared_costs_one_more_call_once(rig, journal):
    for _ in range(3):
        result = rig.client.infer("wider", wide(16), parameters=journal.parameters(widen=2), timeout=60)
        np.testing.assert_array_equal(result["Y"], 2 * np.tile(wide(16), 2))
    assert len(journal.calls()) == 4
    assert tuple(calls(rig.site, "wider")) == (3, 2)


def test_an_output_smaller_than_declared_shows_nothing_of_an_earlier_call(rig):
    assert added_calls(rig, "shorter", wide(16)) == (1, 1)
    result = rig.client.infer("shorter", wide(16), parameters={"widen": 0}, timeout=60)
    assert result["Y"].shape == (16, 0)


def test_a_job_of_large_chunks_does_not_start_with_all_of_them_in_memory(rig, tmp_path):
    with Site(tmp_path, rig.site.redis_url, rig.local.url) as site:
        x, worker = numbered(96, width=1 << 18), site.worker(max_in_flight=64, max_chunk_bytes=8 << 20)
        # Answers come after a task has stopped sending, so its rows are those that it had in flight at once.
        assert_doubled(site.client().infer("any_width", x, timeout=60, parameters={"sleep": 0.6}), x)
        worker.stop()
        assert max(map(int, re.findall(r"'rows': (\d+)", worker.log.read_text()))) <= 32


def test_top_classes_come_in_the_answer(rig):
    x, before = np.random.default_rng(0).random((16, WIDTH), np.float32), calls(rig.site, "fixed")
    shared, plain = (rig.client.infer(m, x, class_count={"Y": 3}, timeout=60) for m in ("fixed", "plain"))
    np.testing.assert_array_equal(shared["Y"], plain["Y"], strict=True)
    assert tuple(calls(rig.site, "fixed") - before) == (1, 1)


def test_bad_rows_are_found_as_in_plain_calls(rig):
    x = wide(64, at_5=REJECTS, at_40=REJECTS)
    result = rig.client.infer("fixed", x, on_row_error="skip", timeout=60)
    assert list(result.errors) == [5, 40]
    np.testing.assert_array_equal(result["Y"][result.valid], 2 * x[result.valid])


def test_a_late_answer_to_an_abandoned_call_reaches_no_other_call(rig):
    """In a slot that was used again, it would land on the input of the call that waits behind it."""
    journal = rig.site.folder / "all/fragile/journal"
    eventually(lambda: added_calls(rig, "fragile", wide(16)) == (1, 1))
    abandoned = rig.client.submit("fragile", wide(4, at_0=HANGS), parameters={"hang": 3})
    eventually(lambda: str(HANGS) in journal.read_text())
    abandoned.cancel()
    assert added_calls(rig, "fragile", wide(16, first=100)) == (1, 1)


def test_a_region_with_many_abandoned_slots_is_replaced_without_harm_to_triton(rig):
    journal, (old,), pid = rig.site.folder / "all/fragile/journal", files_of(rig.worker), rig.local.pid
    x = wide(640, first=1000)
    x[::16] = REJECTS
    journal.write_text("")
    hanging = rig.client.submit("fragile", wide(16, at_0=HANGS), parameters={"hang": 4})
    eventually(lambda: str(HANGS) in journal.read_text())
    hanging.cancel()
    for job in [
        rig.client.submit("fixed", x[at : at + 16], parameters={"n": at}) for at in range(0, 640, 16)
    ]:
        assert job.wait(60).error.code == "invalid_input"
    eventually(lambda: not old.exists() and old.name not in regions(rig.local))
    assert added_calls(rig, "fragile", wide(16)) == (1, 1)
    assert rig.local.running and rig.local.pid == pid


def test_a_region_that_triton_has_lost_costs_no_retry_and_is_registered_again(rig):
    raw, key = rig.site.raw(), rig.site.key("totals:fixed")
    retries = raw.hget(key, "retries")
    with grpc.InferenceServerClient(rig.local.url) as direct:
        direct.unregister_system_shared_memory()
    assert added_calls(rig, "fixed", wide(16)) == (1, 0)
    assert raw.hget(key, "retries") == retries
    eventually(lambda: added_calls(rig, "fixed", wide(16)) == (1, 1))


def test_replicas_that_can_and_cannot_use_it_a_restart_and_a_killed_workers_leftovers(rig, tmp_path, journal):
    tritons = [rig.local, rig.second, rig.elsewhere, rig.refusing]
    with Site(tmp_path, rig.site.redis_url, ",".join(each.url for each in tritons)) as site:
        worker = site.worker("--pool=prefork", "--concurrency=2", triton_shared_memory="true")
        client, x = site.client(), wide(1600)
        eventually(lambda: len(regions(rig.second)) == 2)
        job = client.submit("fixed", x, parameters=journal.parameters(sleep=0.05))
        eventually(lambda: sum(call["triton"] == rig.second.pid for call in journal.calls()) > 3)
        assert {call["triton"] for call in journal.calls()} == {each.pid for each in tritons}
        rig.second.kill()
        rig.second.start()
        assert_doubled(job.result(60), x)
        answered, shared = calls(site, "fixed")
        assert 0 < shared < answered
        for triton, why in ((rig.elsewhere, "Unable to open"), (rig.refusing, "restricted")):
            said = [line for line in worker.log.read_text().splitlines() if f"{triton.url} is off" in line]
            assert len(said) == 2 and "WARNING" in said[0] and why in said[0]
        eventually(lambda: regions(rig.second) == {file.name for file in files_of(worker)})
        eventually(lambda: len(regions(rig.second)) == 2)

        doctor = [sys.executable, "-m", "tritonq", "doctor", "--json"]
        found = subprocess.run(doctor, env=site.environ(triton_shared_memory="true"), capture_output=True)
        levels = [f["level"] for f in json.loads(found.stdout) if "memory with" in f["message"]]
        assert levels == ["ok", "ok", "warning", "warning"]

        left, (live,) = files_of(worker), files_of(rig.worker)
        os.killpg(worker.pid, signal.SIGKILL)
    eventually(lambda: not any(file.exists() for file in left) and regions(rig.local) == {live.name})
    assert added_calls(rig, "fixed", wide(16)) == (1, 1)


def test_a_64_mb_shared_memory_is_left_to_triton(rig, tmp_path):
    with Site(tmp_path, rig.site.redis_url, rig.elsewhere.url) as site:
        (worker,) = site.start(WorkerInTheContainer(rig.elsewhere, site.env(), tmp_path))
        x = wide(1600)
        assert_doubled(site.client().infer("fixed", x, timeout=60), x)
        assert tuple(calls(site, "fixed")) == (100, 0)
        assert "256 MiB free in /dev/shm" in worker.log.read_text()


def test_a_worker_that_stops_leaves_nothing(rig):
    (file,) = files_of(rig.worker)
    rig.worker.stop()
    assert not file.exists()
    assert not regions(rig.local)
