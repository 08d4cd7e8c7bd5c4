"""What a Celery worker does for us beside running tasks."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import bootsteps
from celery.concurrency import thread
from celery.worker.consumer import Control
from kombu.asynchronous import get_event_loop
from redis.exceptions import OutOfMemoryError

from tritonq.store import leases
from tritonq.store.connection import Connection
from tritonq_workers.background import local_workers
from tritonq_workers.background.loop import Loop
from tritonq_workers.background.presence import PRESENCE_SECONDS, Presence
from tritonq_workers.celery_app.process import take_turns_on_cores
from tritonq_workers.notifications import delivery_loops

_log = logging.getLogger(__name__)
_POOLS = {"celery.concurrency.thread": "threads", "celery.concurrency.prefork": "prefork"}
_SWEEP_SECONDS = 0.05
_HEAD_START_SECONDS = 0.001


class _ThreadPool(thread.TaskPool):  # type: ignore[misc]
    """Wakes Celery's event loop when a task ends. It would else see the free slot up to a second later."""

    def on_start(self) -> None:
        self._hub = get_event_loop()  # After a reconnection Celery goes on with this one, but unlists it.

    def on_apply(self, *args: Any, accept_callback: Callable[..., None], **options: Any) -> Any:
        begun = threading.Event()

        def accept(*when: Any) -> None:
            accept_callback(*when)
            begun.set()

        result = super().on_apply(*args, accept_callback=accept, **options)
        result.f.add_done_callback(lambda _: self._hub.call_soon(lambda: None))
        # The task goes first. The loop then asks for the next message while the task waits for its claim.
        begun.wait(_HEAD_START_SECONDS)
        return result


class Background(bootsteps.StartStopStep):  # type: ignore[misc]
    """The loops of the worker's main process, which under prefork must never touch gRPC."""

    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        module = worker.pool_cls.__module__
        if module not in _POOLS:
            raise SystemExit(
                f"tritonq: the {module.rpartition('.')[2]} pool is not supported, since leases are "
                "renewed and gRPC answers on real threads: use --pool threads or --pool prefork"
            )
        take_turns_on_cores()
        self._in_process = _POOLS[module] == "threads"
        if self._in_process:
            worker.pool_cls = _ThreadPool

    def create(self, worker: Any) -> None:
        slots, self._redis = worker.concurrency, Connection(worker.app.settings)
        processes = 1 if self._in_process else slots
        worker.presence = Presence(self._redis, worker.hostname, slots=slots, processes=processes)
        self._loops = [
            Loop("sweeper", self._sweep, _SWEEP_SECONDS),
            Loop("presence", worker.presence.report, PRESENCE_SECONDS),
            *delivery_loops(worker.app.settings, self._redis),
        ]

    def start(self, worker: Any) -> None:
        self._signature = local_workers.sign(worker.app.settings, worker.hostname)  # For the health probe.
        if self._in_process:
            worker.app.runtime()
        for loop in self._loops:
            loop.start()

    def stop(self, worker: Any) -> None:
        for loop in self._loops:
            loop.stop()
        worker.presence.leave()

    terminate = stop

    def _sweep(self) -> None:
        rescued, resent = leases.sweep(self._redis)
        if rescued or resent:
            _log.warning(
                "rescued %d tasks from lost workers, and sent %d lost messages again", rescued, resent
            )


class Consuming(bootsteps.StartStopStep):  # type: ignore[misc]
    """Feeds the worker's presence from the consumer's event loop, anew after each reconnection."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _timer: Any = None

    def create(self, consumer: Any) -> None:
        # Remote control begins with a write. A worker must start without it, to empty a Redis that is full.
        for step in consumer.blueprint.order:
            if isinstance(step, Control):
                step.start = partial(_unless_full, step.start)

    def start(self, consumer: Any) -> None:
        presence = consumer.controller.presence
        presence.greet([queue.name for queue in consumer.task_consumer.queues])
        self._timer = consumer.timer.call_repeatedly(PRESENCE_SECONDS, presence.tick, (consumer,))

    def stop(self, consumer: Any) -> None:
        if self._timer is not None:
            self._timer.cancel()

    shutdown = stop


def _unless_full(start: Callable[[Any], None], consumer: Any) -> None:
    try:
        start(consumer)
    except OutOfMemoryError:
        _log.warning("Redis is full, so this worker answers no remote control until it restarts")
