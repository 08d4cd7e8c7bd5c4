"""Renews this process's leases, and tells each task of jobs that have ended behind its back."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tritonq.core.errors import StoreUnavailable
from tritonq.store.leases import Lease, LeaseLost
from tritonq_workers.planning.chunks import Job

BEAT_SECONDS = 0.2


@dataclass(eq=False)
class Holding:
    """What a task and the heartbeat share."""

    lease: Lease
    jobs: Sequence[Job]
    permits: int
    """The task lowers this as its last calls land, so that other tasks can start."""
    is_leaving: Callable[[], bool]
    inbox: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    since: float = field(default_factory=time.monotonic)
    lost: bool = False
    after_beat: Callable[[], None] | None = None
    """For a task that is waiting on a call, and not on its inbox."""

    @property
    def leaving(self) -> bool:
        return self.is_leaving()


class Heartbeat:
    """It runs on a thread of its own, so a chunk may take longer than a lease."""

    def __init__(self) -> None:
        self._holdings: set[Holding] = set()

    @contextlib.contextmanager
    def keeping(self, holding: Holding) -> Iterator[None]:
        self._holdings.add(holding)
        try:
            yield
        finally:
            self._holdings.discard(holding)

    def beat(self) -> None:
        for holding in list(self._holdings):
            if time.monotonic() - holding.since > BEAT_SECONDS / 2:
                with contextlib.suppress(StoreUnavailable):
                    _renew(holding)
                holding.inbox.put(None)
                if after_beat := holding.after_beat:
                    after_beat()


def _renew(holding: Holding) -> None:
    jobs = {job.id: job for job in holding.jobs if not job.ended}
    try:
        for job_id in holding.lease.renew(holding.permits, list(jobs), holding.jobs[0].run):
            jobs[job_id].ended = True
    except LeaseLost:
        holding.lost = True
