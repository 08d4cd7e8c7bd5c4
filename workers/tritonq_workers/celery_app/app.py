"""The Celery app. Producers never build it: the job store writes their messages."""

from __future__ import annotations

import argparse
import contextlib
import logging
import mmap
import os
import threading
from typing import Any

from celery import Celery, signals
from celery.worker.request import Request
from kombu import Queue

from tritonq.core.errors import StoreUnavailable
from tritonq.core.per_process import PerProcess
from tritonq.store import catalog
from tritonq.store.connection import Connection
from tritonq_workers.celery_app.bootsteps import Background, Consuming
from tritonq_workers.celery_app.broker import DEFAULT_QUEUE, broker_settings
from tritonq_workers.execution.runtime import Runtime
from tritonq_workers.execution.task import JobsFailed, run_task
from tritonq_workers.logs import set_up_logs
from tritonq_workers.settings import WorkerSettings

_HOST_APPLICATIONS = (
    "CELERY_BROKER_URL",
    "CELERY_BROKER_READ_URL",
    "CELERY_BROKER_WRITE_URL",
    "CELERY_CONFIG_MODULE",
)


class App(Celery):  # type: ignore[misc]
    def __init__(self, settings: WorkerSettings) -> None:
        # Celery lets these variables win over any setting, and they are meant for another app.
        for name in _HOST_APPLICATIONS:
            os.environ.pop(name, None)
        super().__init__("tritonq", set_as_current=False, backend="disabled", loader="app", fixups=[])
        self.settings = settings
        self.redis = Connection(settings)
        self._known_models: set[str] = set()
        self._leaving = mmap.mmap(-1, 1)  # One byte that forked children see too.
        self._runtime = PerProcess(lambda: Runtime(settings, lambda: self._leaving[0] == 1).start())
        self._runtime_lock = threading.Lock()

        queues = {DEFAULT_QUEUE, settings.queue, *(settings.of_model(m).queue for m in settings.models)}
        self.conf.update(
            **broker_settings(settings),
            task_queues=[Queue(name, no_declare=True) for name in sorted(queues)],
            task_default_queue=DEFAULT_QUEUE,
            task_ignore_result=True,
            accept_content=["json"],
            worker_pool=_pool_asked_for() or settings.pool,
            worker_concurrency=settings.concurrency,
            worker_disable_prefetch=True,
            worker_prefetch_multiplier=1,
            worker_disable_rate_limits=True,
            worker_send_task_events=True,
            # Ours are acknowledged early, so this cancels none. Off, it logs a warning at each reconnection.
            worker_cancel_long_running_tasks_on_connection_loss=True,
            worker_enable_prefetch_count_reduction=False,
            worker_redirect_stdouts=False,
        )
        self.steps["worker"].add(Background)
        self.steps["consumer"].add(Consuming)
        self.task(run, name="tritonq.run", bind=True, shared=False, throws=(JobsFailed,), Request=_Request)
        signals.setup_logging.connect(self._set_up_logs)
        signals.worker_process_init.connect(self._start_child)
        signals.worker_shutting_down.connect(self._leave)
        signals.worker_shutdown.connect(self._stop)

    def runtime(self) -> Runtime:
        with self._runtime_lock:
            return self._runtime.get()

    def knows_model(self, model: object) -> bool:
        if not isinstance(model, str):
            return False
        with contextlib.suppress(StoreUnavailable):
            if model not in self._known_models and catalog.has_model(self.redis, model):
                self._known_models.add(model)
        return model in self._known_models

    def _set_up_logs(self, loglevel: int | str | None = None, logfile: str | None = None, **_: Any) -> None:
        set_up_logs(self.settings.log_format, loglevel or logging.INFO, logfile)

    def _start_child(self, **_: Any) -> None:
        # On a thread, since Celery kills a child that takes seconds to start, and Triton may be slow.
        threading.Thread(target=self.runtime, daemon=True).start()

    def _leave(self, **_: Any) -> None:
        self._leaving[0] = 1

    def _stop(self, **_: Any) -> None:
        if runtime := self._runtime.take():
            runtime.stop()


def _pool_asked_for() -> str | None:
    """Celery takes `--pool=prefork` for its own default, and would let our setting win over it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-P", "--pool", nargs="?")
    return "prefork" if parser.parse_known_args()[0].pool in ("prefork", "processes") else None


def run(task: Any, task_id: str) -> dict[str, Any]:
    return run_task(task.app.runtime(), task_id, task.request.id)


class _Request(Request):  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # This is the name in Flower's list and metrics. A mistyped model keeps the generic one.
        if self.app.knows_model(model := self.request_dict.get("model")):
            self.name = model
