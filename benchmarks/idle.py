"""What idle workers cost, with few models and with many."""

import shutil
import time

import psutil
import redis

from benchmarks.measuring import Figure, ratios
from benchmarks.rig import WIDTH
from tritonq import Client
from tritonq_workers.devstack.services import Worker
from tritonq_workers.devstack.triton import TritonServer

FEW, MANY, WORKERS, SECONDS = 2, 200, 3, 10
# Each Python model is a process of its own, so all but one of the models are ensembles.
_ENSEMBLE = f"""platform: "ensemble" max_batch_size: 64
input [{{ name: "X" data_type: TYPE_FP32 dims: [{WIDTH}] }}]
output [{{ name: "Y" data_type: TYPE_FP32 dims: [{WIDTH}] }}]
ensemble_scheduling {{ step [{{ model_name: "double" model_version: -1
    input_map {{ key: "X" value: "X" }} output_map {{ key: "Y" value: "Y" }} }}] }}"""


def idle(rig):
    """Both deployments run side by side, so that each round compares the same seconds."""
    work, meters = f"{WORKERS} idle workers", {count: _deploy(rig, count) for count in (FEW, MANY)}
    used = {count: [] for count in meters}
    for _ in range(min(3, rig.rounds)):
        before = {count: read() for count, read in meters.items()}
        time.sleep(SECONDS)
        for count, read in meters.items():
            used[count].append(
                [(now - then) / SECONDS for now, then in zip(read(), before[count], strict=True)]
            )
    figures = []
    kinds = [("Redis commands", "a second", 1.5), ("CPU of workers, Redis and Triton", "ms a second", 2)]
    for column, (name, unit, most) in enumerate(kinds):
        few, many = ([each[column] for each in used[count]] for count in (FEW, MANY))
        figures += [
            Figure(work, f"{name}, {FEW} models", few, unit),
            Figure(work, f"{name}, {MANY} models", many, unit),
            Figure(work, f"{name}, {MANY} / {FEW}", ratios(many, few), "x", at_most=most),
        ]
    return figures


def _deploy(rig, count):
    """Returns a function that reads the commands and the milliseconds of CPU used so far."""
    models = shutil.copytree(rig.folder / "double", rig.folder / f"{count}-models")
    for number in range(1, count):
        (models / f"ensemble-{number}" / "1").mkdir(parents=True)
        (models / f"ensemble-{number}" / "config.pbtxt").write_text(_ENSEMBLE)
    triton, store = rig.enter_context(TritonServer(models, rig.folder)), rig.redis()
    env = {"TRITONQ_REDIS_URL": store.url, "TRITONQ_TRITON_URL": triton.url}
    workers = [rig.enter_context(Worker(env, rig.folder)) for _ in range(WORKERS)]
    with Client(store.url) as client:
        while sum(model.ready for model in client.models()) < count:
            time.sleep(0.1)
    raw = rig.enter_context(redis.Redis.from_url(store.url))
    processes = [psutil.Process(each.pid) for each in (*workers, store, triton)]

    def read():
        cpu = sum(sum(process.cpu_times()[:2]) for process in processes)
        return raw.info("stats")["total_commands_processed"], 1000 * cpu

    return read
