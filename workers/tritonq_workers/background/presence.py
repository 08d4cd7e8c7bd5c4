"""Tells Redis that this worker is consuming, for as long as that is true."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from typing import Any

from tritonq.core.errors import StoreUnavailable
from tritonq.store import catalog
from tritonq.store.connection import Connection

PRESENCE_SECONDS = 1.0
_STALLED_SECONDS = 5.0


class Presence:
    def __init__(self, redis: Connection, name: str, *, slots: int, processes: int) -> None:
        self._redis, self._name = redis, f"{name}/{os.getpid()}"  # Celery's default name is not unique.
        self._worker = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "slots": slots,
            "processes": processes,
        }
        self._queues: dict[str, bool] = {}
        self._ticked_at = 0.0

    def greet(self, queues: list[str]) -> None:
        """Checks in before the first task, which is then spread over this worker too."""
        self._queues, self._ticked_at = dict.fromkeys(queues, True), time.monotonic()
        with contextlib.suppress(StoreUnavailable):
            self.report()

    def tick(self, consumer: Any) -> None:
        """Called from Celery's own event loop, so it stops when that loop does."""
        queues = consumer.task_consumer.queues if consumer.task_consumer else ()
        self._queues = {queue.name: True for queue in queues if consumer.task_consumer.consuming_from(queue)}
        self._ticked_at = time.monotonic()

    def report(self) -> None:
        consuming = self._queues and time.monotonic() - self._ticked_at < _STALLED_SECONDS
        catalog.check_in(
            self._redis, self._name, {**self._worker, "queues": self._queues} if consuming else None
        )

    def leave(self) -> None:
        with contextlib.suppress(StoreUnavailable):
            catalog.check_in(self._redis, self._name, None)
