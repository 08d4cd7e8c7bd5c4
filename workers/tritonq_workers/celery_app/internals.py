"""Every use of Celery's and kombu's undocumented parts.

`tests/integration/test_celery_internals.py` checks each one. Run it before raising their version caps.
"""

import argparse
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from celery.bin.base import CLIContext
from celery.bin.worker import worker as worker_command
from celery.concurrency import thread
from celery.worker import consumer, request, state
from kombu.asynchronous import get_event_loop
from redis import exceptions

_log = logging.getLogger(__name__)
_RECONNECT_SECONDS = 1.0
_EVENT_BATCH_SECONDS = 0.2
_HEAD_START_SECONDS = 0.001
_MOST_WAITING_TASKS = 2048


def run_worker_command(app: Any, arguments: list[str]) -> None:
    """Runs `celery worker`, without importing Celery's other commands and Flower.

    `app.worker_main` imports them all, drops the exit code, and prints a traceback for a typo.
    """
    context = CLIContext(app, no_color=bool(os.environ.get("NO_COLOR")), workdir=None)
    worker_command.main(arguments, prog_name="tritonq worker", obj=context)


def choose_pool(configured: str) -> str:
    """Returns the `worker_pool` setting, which Celery wrongly prefers to an explicit `--pool=prefork`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-P", "--pool", nargs="?")
    return "prefork" if parser.parse_known_args()[0].pool in ("prefork", "processes") else configured


def set_up_pool(worker: Any) -> bool:
    """Returns whether tasks run on threads, and if so installs our pool. Exits on an unsupported pool."""
    if worker.pool_cls.__module__ == "celery.concurrency.prefork":
        return False
    if worker.pool_cls.__module__ != thread.__name__:
        raise SystemExit(
            f"tritonq: the {worker.pool_cls.__module__.rpartition('.')[2]} pool is not supported, since "
            "leases are renewed and gRPC answers on real threads: use --pool threads or --pool prefork"
        )
    worker.pool_cls = ThreadPool
    return True


class ThreadPool(thread.TaskPool):  # type: ignore[misc]
    """Runs `concurrency` tasks at once, and beside them those that have freed their slot to wait for Triton.

    It wakes Celery's event loop when a slot is free, or the loop would see that up to a second late.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.executor = ThreadPoolExecutor(self.limit + _MOST_WAITING_TASKS)  # It makes threads as needed.
        self._waiting: set[threading.Thread] = set()

    @property
    def num_processes(self) -> int:
        """Celery fetches a message while fewer tasks than this are running."""
        return int(self.limit) + min(len(self._waiting), _MOST_WAITING_TASKS)

    def free_slot(self) -> None:
        """Stops counting the calling task against `concurrency`."""
        self._waiting.add(threading.current_thread())
        self._wake_loop()

    def on_start(self) -> None:
        # After a reconnection Celery keeps using this loop, but `get_event_loop` no longer returns it.
        self._hub = get_event_loop()

    def on_apply(
        self, target: Callable[..., Any], *args: Any, accept_callback: Callable[..., None], **options: Any
    ) -> Any:
        started = threading.Event()

        def run(*task_args: Any, **task_options: Any) -> Any:
            started.set()
            try:
                return target(*task_args, **task_options)
            finally:
                self._waiting.discard(threading.current_thread())

        # Accepting the task here saves its thread from waking the loop to acknowledge the message.
        accept_callback(os.getpid(), time.monotonic())
        result = super().on_apply(run, *args, **options)
        result.f.add_done_callback(lambda _: self._wake_loop())
        # Let the task start first. The loop then fetches the next message while the task waits for Redis.
        started.wait(_HEAD_START_SECONDS)
        return result

    def _wake_loop(self) -> None:
        self._hub.call_soon(lambda: None)


class Request(request.Request):  # type: ignore[misc]
    """Names a task after its model in Flower's list and metrics. An unknown model keeps the generic name."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if self.app.knows_model(model := self.request_dict.get("model")):
            self.name = model


class Consumer(consumer.Consumer):  # type: ignore[misc]
    """Starts on a full Redis, resumes within a second of a restart or failover, and batches task events."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        for step in self.blueprint.order:
            if isinstance(step, consumer.Control):
                step.start = partial(self._start_remote_control, step.start)

    def ensure_connected(self, conn: Any) -> Any:
        """Tries at least once a second. Celery's own pause between tries grows to 30 seconds."""
        reported: set[type] = set()

        def report(error: Exception, _: float) -> None:
            if type(error) not in reported:
                reported.add(type(error))
                _log.warning("waiting for Redis at %s: %s", self.app.settings.redis, error)

        pauses = {"interval_start": 0.25, "interval_step": 0.25, "interval_max": _RECONNECT_SECONDS}
        conn.ensure_connection(report, callback=state.maybe_shutdown, **pauses)
        return super().ensure_connected(conn)

    def on_connection_error_after_connected(self, exc: Exception) -> None:
        """Logs the cause, since Celery's own line gives only the error's class."""
        _log.warning("lost Redis at %s: %s", self.app.settings.redis, exc)
        super().on_connection_error_after_connected(exc)

    def register_with_event_loop(self, hub: Any) -> None:
        super().register_with_event_loop(hub)
        hub.call_repeatedly(_EVENT_BATCH_SECONDS, self._flush_events)
        if self.app.settings.redis.service:
            hub.call_repeatedly(_RECONNECT_SECONDS, self._follow_primary, self.app.redis.primary())

    def on_send_event_buffered(self) -> None:
        """Leaves the event for the next batch. Sent one by one, events cost as much as a small task."""

    def _start_remote_control(self, start: Callable[[Any], None], parent: Any) -> None:
        """Remote control needs a write, which a full Redis refuses. The worker must still start draining."""
        try:
            start(parent)
        except exceptions.OutOfMemoryError:
            _log.warning("Redis is full, so this worker answers no remote control until it restarts")

    def _follow_primary(self, connected_to: tuple[str, int]) -> None:
        """Forces a reconnection after a failover, or Celery would keep waiting at the old primary."""
        if self.app.redis.primary() != connected_to:
            raise exceptions.ConnectionError("the Sentinels name a new primary")
