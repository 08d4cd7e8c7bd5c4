"""What a process needs to run tasks. Each makes its own, since a gRPC channel does not survive a fork."""

from __future__ import annotations

import gc
from collections.abc import Callable

from tritonq._settings import Settings
from tritonq._store.connection import Connection
from tritonq_workers._loop import Loop
from tritonq_workers._process import keep_freed_memory
from tritonq_workers._publisher import SURVEY_SECONDS, Publisher
from tritonq_workers._run.heartbeat import BEAT_SECONDS, Heartbeat
from tritonq_workers._triton.fleet import Fleets


class Runtime:
    def __init__(self, settings: Settings, is_leaving: Callable[[], bool]) -> None:
        self.settings = settings
        self.is_leaving = is_leaving
        self.redis = Connection(settings)
        self.fleets = Fleets(settings)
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
