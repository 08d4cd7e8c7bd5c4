"""The Celery app. Producers never build it: the job store writes their messages."""

import contextlib
import gc
import logging
import mmap
import os
import threading
import time
from typing import Any

from celery import Celery, signals
from kombu import Queue

from tritonq.core.errors import StoreUnavailable
from tritonq.core.per_process import PerProcess
from tritonq.store import catalog
from tritonq.store.connection import Connection
from tritonq.store.objects.cleaner import clean
from tritonq.store.objects.store import ObjectStore
from tritonq_workers.background.discovery import discovery_loops
from tritonq_workers.background.heartbeat import HEARTBEAT_SECONDS, LIFELINE_SECONDS, renew_leases
from tritonq_workers.background.loop import Loop
from tritonq_workers.background.recovery import RECOVERY_SECONDS, Recovery
from tritonq_workers.background.shared_memory import SHARED_MEMORY_SECONDS, SharedMemory
from tritonq_workers.background.tuner import TUNER_SECONDS, Tuner
from tritonq_workers.celery_app.bootsteps import BackgroundStep, PresenceStep
from tritonq_workers.celery_app.broker import DEFAULT_QUEUE, broker_settings
from tritonq_workers.celery_app.internals import Consumer, Request, choose_pool
from tritonq_workers.celery_app.tuning import keep_freed_memory
from tritonq_workers.execution.runtime import Runtime
from tritonq_workers.execution.task import JobsFailed, run_task
from tritonq_workers.logs import set_up_logs
from tritonq_workers.processors.pool import Processors
from tritonq_workers.settings import WorkerSettings

_CLEANER_SECONDS = 1.0


class App(Celery):  # type: ignore[misc]
    def __init__(self, settings: WorkerSettings) -> None:
        # These variables are meant for the user's own Celery app, but they would override our settings.
        for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "CONFIG_MODULE"):
            os.environ.pop(f"CELERY_{name}", None)
        super().__init__("tritonq", set_as_current=False, backend="disabled", loader="app", fixups=[])
        self.settings = settings
        self.redis = Connection(settings)
        # This raises now if a library is missing, and not in the first task.
        self.payload_url = ObjectStore(self.redis, settings).url
        self.processors = Processors(settings)
        self._started_at = time.monotonic()
        self._known_models: set[str] = set()
        self._shutting_down = mmap.mmap(-1, 1)  # A flag in shared memory, so that forked children see it.
        self._runtime = PerProcess(self._start_runtime)
        self._loops = PerProcess(list[Loop])
        self._shared_memory = PerProcess(list[SharedMemory])
        self._runtime_lock = threading.Lock()

        queues = {DEFAULT_QUEUE, settings.queue, *(settings.of_model(m).queue for m in settings.models)}
        self.conf.update(
            **broker_settings(settings),
            task_queues=[Queue(name, no_declare=True) for name in sorted(queues)],
            task_default_queue=DEFAULT_QUEUE,
            task_ignore_result=True,
            accept_content=["json"],
            worker_pool=choose_pool(settings.pool),
            worker_consumer=f"{Consumer.__module__}:Consumer",
            worker_concurrency=settings.concurrency,
            worker_disable_prefetch=True,
            worker_prefetch_multiplier=1,
            worker_disable_rate_limits=True,
            worker_send_task_events=True,
            # This only silences a warning at each reconnection: tasks that are acknowledged early go on.
            worker_cancel_long_running_tasks_on_connection_loss=True,
            worker_enable_prefetch_count_reduction=False,
            worker_redirect_stdouts=False,
        )
        self.steps["worker"].add(BackgroundStep)
        self.steps["consumer"].add(PresenceStep)
        self.task(run, name="tritonq.run", bind=True, shared=False, throws=(JobsFailed,), Request=Request)
        signals.setup_logging.connect(self._set_up_logs)
        signals.worker_process_init.connect(self._start_child)
        signals.worker_shutting_down.connect(self._begin_shutdown)
        signals.worker_shutdown.connect(self._stop)
        signals.worker_process_shutdown.connect(self._stop)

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

    def _start_runtime(self) -> Runtime:
        keep_freed_memory()
        gc.freeze()  # Spares each full collection a walk through Celery's and gRPC's objects.
        runtime = Runtime(self.settings, lambda: self._shutting_down[0] == 1, processors=self.processors)
        lifeline = Loop("lifeline", runtime.lifeline.keep, LIFELINE_SECONDS)
        self._shared_memory.get().append(shared_memory := SharedMemory(runtime.pools))
        registering = Loop("shared-memory", shared_memory.step, SHARED_MEMORY_SECONDS)
        before_first_task = [*discovery_loops(runtime, self._started_at), lifeline, registering]
        for loop in before_first_task:
            loop.step()
        heartbeat = Loop("heartbeat", lambda: renew_leases(runtime), HEARTBEAT_SECONDS)
        recovery = Loop("recovery", Recovery(runtime).step, RECOVERY_SECONDS)
        tuner = Loop("tuner", Tuner(runtime).step, TUNER_SECONDS)
        loops = [*before_first_task, heartbeat, recovery, tuner]
        if runtime.objects.url:
            loops.append(Loop("cleaner", lambda: clean(runtime.redis, runtime.objects), _CLEANER_SECONDS))
        for loop in loops:
            self._loops.get().append(loop)
            loop.start()
        return runtime

    def _set_up_logs(self, loglevel: int | str | None = None, logfile: str | None = None, **_: Any) -> None:
        set_up_logs(self.settings.log_format, loglevel or logging.INFO, logfile)

    def _start_child(self, **_: Any) -> None:
        # Triton may be slow to answer, and Celery kills a child that takes seconds to start.
        threading.Thread(target=self.runtime, daemon=True).start()

    def _begin_shutdown(self, **_: Any) -> None:
        self._shutting_down[0] = 1

    def _stop(self, **_: Any) -> None:
        for loop in self._loops.get():
            loop.stop()
        for shared_memory in self._shared_memory.get():
            shared_memory.close()


def run(task: Any, task_id: str) -> dict[str, Any]:
    return run_task(task.app.runtime(), task_id, task.request.id, task.request.get("model", ""))
