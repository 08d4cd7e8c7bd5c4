"""Bounds on the memory that Flower's --max-tasks and --max-workers leave open."""

from __future__ import annotations

import threading
from typing import Any

_MOST_EVENTS_PENDING = 10_000


class EventGate:
    """Drops the events that Flower is too slow for, which it would queue without limit."""

    def __init__(self, flower: Any) -> None:
        self._flower = flower
        self._room = threading.Semaphore(_MOST_EVENTS_PENDING)

    def offer(self, event: dict[str, Any]) -> None:
        if self._room.acquire(blocking=False):
            self._flower.io_loop.add_callback(self._take, event)

    def _take(self, event: dict[str, Any]) -> None:
        self._room.release()
        self._flower.events.state.event(event)


def forget_workers(flower: Any) -> None:
    """Flower would keep the counts, details and metrics of every worker that it has ever seen."""
    flower.purge_offline_worker_metrics()
    state = flower.events.state
    for kept in (state.counter, flower.inspector.workers):
        for name in set(kept) - set(state.workers):
            del kept[name]
