"""What the gateway reads of a job, as steps that the client's threads run."""

from __future__ import annotations

import math
import time
from collections.abc import Generator
from typing import NamedTuple

from tritonq.client.reader import Reader, has_more
from tritonq.client.service import JobService
from tritonq.client.steps import Pause, Steps
from tritonq.core.codec import Piece
from tritonq.core.errors import JobFailed, WaitTimeout
from tritonq.core.status import JobStatus, error_of, to_status
from tritonq.gateway.errors import HttpError
from tritonq.gateway.result import Encoded, ResultWriter, Wanted
from tritonq.store.events import Watch
from tritonq.store.jobs import Snapshot

_QUIET_SECONDS = 15


class News(NamedTuple):
    """A decoupled model's new responses, each with its cursor and attempt, and the status if it changed."""

    responses: list[tuple[int, Piece, int]]
    status: JobStatus | None
    cursor: int


class Follower(Reader):
    """One request's reading. `wait` is how many seconds it gives the job to end."""

    def __init__(self, service: JobService, wait: float = math.inf) -> None:
        super().__init__(service.store, service._events.get(), service._owner, wait)

    def status(self, job_id: str) -> Steps[JobStatus]:
        with Watch(self._events, [job_id]) as watch:
            snapshot = yield from self._outwait(watch, job_id, None)
        yield to_status(snapshot)

    def encoded(self, job_id: str, wanted: Wanted, failure_status: int | None) -> Steps[Encoded]:
        """The result. A job that did not succeed is refused with `failure_status`, or its code's own."""
        with Watch(self._events, [job_id]) as watch:
            snapshot = yield from self._outwait(watch, job_id, None if wanted.start else 0)
            if not wanted.partial:
                _require_success(snapshot, failure_status)
            if wanted.start or not snapshot.items or wanted.partial:
                cursor = self.cursor_before(snapshot.record, wanted.start)
                snapshot = yield from self._read_one(watch, job_id, cursor, holes=True)
            writer = ResultWriter(snapshot.record, wanted)
            while True:
                for item in self._pieces(snapshot):
                    writer.add(*item)
                if writer.complete or not has_more(snapshot):
                    break
                yield Pause(watch, 0)  # Other requests get their turn on the thread.
                snapshot = yield from self._read_one(watch, job_id, snapshot.items[-1][1], holes=True)
        if not (writer.complete or wanted.partial):
            raise JobFailed(f"job {job_id} lost rows of its output", code="data_lost", job_id=job_id)
        yield writer.finish(snapshot.record)

    def news(self, job_id: str, cursor: int) -> Steps[News]:
        """Goes on until a final status, and is never silent for long."""
        told, told_at, decoupled = None, time.monotonic(), False
        with Watch(self._events, [job_id]) as watch:
            while True:
                snapshot = yield from self._read_one(watch, job_id, cursor if decoupled else None)
                if not decoupled and (decoupled := "responses" in snapshot.record):
                    continue
                responses = [(after, piece, attempt) for _, after, piece, attempt in self._pieces(snapshot)]
                cursor = snapshot.items[-1][1] if snapshot.items else cursor
                if has_more(snapshot):
                    yield News(responses, None, cursor)
                    continue
                status = to_status(snapshot)
                progress = (status.run, status.state, status.rows_done, status.detail)
                if responses or progress != told or time.monotonic() - told_at > _QUIET_SECONDS:
                    yield News(responses, status if progress != told else None, cursor)
                    told, told_at = progress, time.monotonic()
                if snapshot.ended:
                    return
                yield self._pause(watch, snapshot)

    def _outwait(self, watch: Watch, job_id: str, cursor: int | None) -> Generator[Pause, None, Snapshot]:
        """The job when it ends or the wait does. The output from `cursor` may come along, to save a read."""
        while True:
            snapshot = yield from self._read_one(watch, job_id, cursor)
            if snapshot.ended or self._time_left() <= 0:
                return snapshot
            if snapshot.items:  # It comes in parts, and the same ones would be read at every wake.
                cursor = None
            try:
                yield self._pause(watch, snapshot)
            except WaitTimeout:
                return snapshot


def _require_success(snapshot: Snapshot, status: int | None) -> None:
    if error := error_of(snapshot.record):
        raise HttpError.of(error, status)
    if not snapshot.ended:
        now = to_status(snapshot)
        why = f" ({now.detail})" if now.detail else ""
        raise HttpError(
            "not_finished",
            f"job {now.id} is {now.state}, with {now.rows_done:,} of {now.rows_total:,} rows done{why}: "
            "ask again, with `Prefer: wait=30` to wait for it, or with ?partial=true for the rows so far",
            job_id=now.id,
        )
