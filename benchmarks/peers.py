"""Each peer's ways to do a piece of work, by the name of their tuning."""

import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from tritony import InferenceClient

from benchmarks.direct import Direct, DirectWithSharedMemory
from benchmarks.plain_celery import make_app
from tritonq_workers.devstack.process import Process

POOLS = {
    "solo": ["--pool=solo"],
    "prefork 2": ["--pool=prefork", "--concurrency=2"],
    "prefork 4": ["--pool=prefork", "--concurrency=4"],
    "threads 4": ["--pool=threads", "--concurrency=4"],
}
WINDOWS = (4, 8, 16, 32, 64)


def direct(url, x, batch, model="double", windows=WINDOWS):
    client = Direct(url, model)
    return {f"window {window}": partial(client.run, x, window, batch) for window in windows}


def direct_with_shared_memory(rig, url, x, batch, model="double", windows=WINDOWS):
    client = rig.enter_context(DirectWithSharedMemory(url, model, x[:batch], max(windows)))
    return {f"window {window}": partial(client.run, x, window) for window in windows}


def tritony(url, x):
    clients = {
        tasks: InferenceClient.create_with("double", url, concurrency=tasks) for tasks in (2, 4, 8, 16)
    }
    return {f"concurrency {tasks}": partial(client, x) for tasks, client in clients.items()}


class _CeleryWorker(Process):
    def __init__(self, env, folder, args):
        super().__init__("The plain Celery worker", Path(folder) / "plain-celery.log")
        self._env, self._args = env, args

    def _command(self):
        return [sys.executable, "-m", "benchmarks.plain_celery", *self._args], self._env

    def _ready(self):
        return "[queues]" in self._logged()


class PlainCelery:
    def __init__(self, rig, persistent=False):
        self._url = rig.redis(persistent).url
        self._env = {"BENCH_REDIS_URL": self._url, "BENCH_TRITON_URL": rig.double, "C_FORCE_ROOT": "1"}
        self._folder, self._app = rig.folder, make_app(self._url)

    @contextmanager
    def worker(self, pool):
        with _CeleryWorker(self._env, self._folder, POOLS[pool]):
            self.run([np.zeros((1, 384), np.float32)] * 20)
            yield

    def run(self, jobs):
        """Submits them all, and then fetches each result."""
        sent = [self._app.tasks["infer"].delay(job) for job in jobs]
        return [each.get(timeout=300) for each in sent]

    def forget(self):
        client = self._app.backend.client
        for key in client.scan_iter("celery-task-meta-*", 1000):
            client.unlink(key)

    def best_pool(self, cost):
        """The pool under which `cost()` is lowest."""
        costs = {}
        for pool in POOLS:
            with self.worker(pool):
                costs[pool] = cost()
            self.forget()
        return min(costs, key=costs.get)
