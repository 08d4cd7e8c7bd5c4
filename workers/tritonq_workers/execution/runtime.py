"""What a process needs to run tasks. Each makes its own, since a gRPC channel does not survive a fork."""

from __future__ import annotations

import gc
from collections.abc import Callable

from tritonq.store.connection import Connection
from tritonq_workers.background.discovery import SURVEY_SECONDS, Publisher
from tritonq_workers.background.heartbeat import BEAT_SECONDS, Heartbeat
from tritonq_workers.background.loop import Loop
from tritonq_workers.celery_app.process import keep_freed_memory
from tritonq_workers.settings import WorkerSettings
from tritonq_workers.triton.pool import ReplicaPools


class Runtime:
    def __init__(self, settings: WorkerSettings, is_leaving: Callable[[], bool]) -> None:
        self.settings = settings
        self.is_leaving = is_leaving
        self.redis = Connection(settings)
        self.fleets = ReplicaPools(settings)
        self.heartbeat = Heartbeat()
        self._beating = Loop("heartbeat", self.heartbeat.beat, BEAT_SECONDS)
        self._publishing = Loop(
            "catalogue", Publisher(settings, self.redis, self.fleets).publish, SURVEY_SECONDS
        )

    def start(self) -> Runtime:
        keep_freed_memory()
        gc.freeze()  # Spares each full collection a walk through Celery and gRPC.
        self._publishing.step()
        self._publishing.start()
        self._beating.start()
        return self

    def stop(self) -> None:
        self._publishing.stop()
        self._beating.stop()
