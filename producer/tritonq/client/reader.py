"""Follows jobs until they end, and reads their output as it is committed."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Generator, Iterator

from tritonq.client.assembler import RowOrder, response_part
from tritonq.client.steps import Pause, Steps
from tritonq.core.codec import SORTABLE_ROWS, Piece, Unreadable
from tritonq.core.errors import InvalidInput, JobFailed, WaitTimeout
from tritonq.core.options import timeout_seconds
from tritonq.core.results import Part
from tritonq.core.status import JobStatus, error_of, to_status
from tritonq.store import payloads
from tritonq.store.connection import Outage
from tritonq.store.events import Events, Watch
from tritonq.store.jobs import JobStore, Record, Snapshot, check_format, not_found

REREAD_SECONDS = 2.0
_OUTAGE_SECONDS = 0.5
Item = tuple[int, int, Piece, int]
"""The cursors before and after a piece, the piece, and its attempt."""


class Reader:
    """One call of `wait` or `stream`, with its timeout."""

    def __init__(self, store: JobStore, events: Events, owner: str | None, timeout: object) -> None:
        self._store, self._events, self._owner = store, events, owner
        self._timeout = timeout_seconds(timeout)
        self._give_up_at = time.monotonic() + self._timeout

    def wait(self, job_id: str) -> Steps[JobStatus]:
        with Watch(self._events, [job_id]) as watch:
            while not (snapshot := (yield from self._read_one(watch, job_id, None))).ended:
                yield self._pause(watch, snapshot)
        yield to_status(snapshot)

    def stream(self, job_id: str, after: str | None) -> Steps[Part]:
        cursor, order = _cursor(after), RowOrder()
        resumed_at = cursor or None
        with Watch(self._events, [job_id]) as watch:
            while True:
                snapshot = yield from self._read_one(watch, job_id, cursor)
                # The caller may be slow, and the output may expire or be rewritten meanwhile.
                snapshot.items = list(self._store.complete(snapshot))
                for before, stop, piece, attempt in self._pieces(snapshot, resumed_at):
                    if piece.response:
                        yield response_part(stop, attempt, piece)
                    else:
                        yield from order.add(before, stop, piece)
                if snapshot.items:
                    cursor = snapshot.items[-1][1]
                if read_to_end(snapshot):
                    break
                if not snapshot.items:
                    yield self._pause(watch, snapshot)
        if error := error_of(snapshot.record):
            raise error

    def cursor_before(self, record: Record, row: int) -> int:
        """A cursor from which on every row from `row` up is still to come."""
        if "responses" in record or "sequences" in record or row <= SORTABLE_ROWS:
            return 0
        return payloads.piece_start(self._store.redis, record["id"], row - SORTABLE_ROWS)

    def _pieces(self, snapshot: Snapshot, resumed_at: int | None = None) -> Iterator[Item]:
        job_id = snapshot.record["id"]
        for before, after, data in self._store.complete(snapshot):
            if data is None and before == resumed_at:
                raise InvalidInput(
                    f"after={before} is no cursor of this job: pass a part's cursor", job_id=job_id
                )
            try:
                if data is None:
                    visible(self._store.read([job_id])[0], job_id, self._owner)
                    raise Unreadable("it is missing")
                if "responses" not in snapshot.record:
                    yield before, after, Piece.decode(data), 1
                elif data:  # The responses of an attempt that was given up are empty.
                    attempt, _, piece = data.split(b",", 2)
                    yield before, after, Piece.decode(piece), int(attempt)
            except Unreadable as why:
                raise JobFailed(
                    f"job {job_id} lost its output at {before} (data_lost: {why}): submit it again, and see "
                    "that Redis evicts no keys",
                    code="data_lost",
                    job_id=job_id,
                ) from None

    def _read_one(
        self, watch: Watch, job_id: str, cursor: int | None, *, holes: bool = False
    ) -> Generator[Pause, None, Snapshot]:
        watch.take_news()
        read = functools.partial(
            self._store.read, [job_id], None if cursor is None else [cursor], holes=holes
        )
        (snapshot,) = yield from self._outlast(watch, read)
        return visible(snapshot, job_id, self._owner)

    def _outlast(
        self, watch: Watch, read: Callable[..., list[Snapshot | None]]
    ) -> Generator[Pause, None, list[Snapshot | None]]:
        """Reads through an outage of a Redis that has answered before, for as long as the caller waits."""
        if not self._store.redis.ever_reached:
            return read()
        while self._time_left() > _OUTAGE_SECONDS:
            try:
                return read(patience=0)
            except Outage:
                watch.take_news()
            yield Pause(watch, _OUTAGE_SECONDS)
        return read(patience=0)

    def _pause(self, watch: Watch, snapshot: Snapshot) -> Pause:
        if (left := self._time_left()) <= 0:
            raise self._timed_out(snapshot)
        return Pause(watch, min(left, until_reread(snapshot)))

    def _time_left(self) -> float:
        return self._give_up_at - time.monotonic()

    def _timed_out(self, snapshot: Snapshot) -> WaitTimeout:
        status = to_status(snapshot)
        why = f" ({status.detail})" if status.detail else ""
        return WaitTimeout(
            f"job {status.id} is still {status.state} after a wait of {self._timeout:g} s, with "
            f"{status.rows_done:,} of {status.rows_total:,} rows done{why}; it goes on",
            job_id=status.id,
        )


def visible(snapshot: Snapshot | None, job_id: str, owner: str | None) -> Snapshot:
    """The snapshot, if the job exists for this caller and in a format that we know."""
    if snapshot is None or (owner is not None and snapshot.record.get("owner") != owner):
        raise not_found(job_id)
    check_format(snapshot.record)
    return snapshot


def has_more(snapshot: Snapshot) -> bool:
    """Whether more is committed past the snapshot's items, which one reply had no room for."""
    if not snapshot.items:
        return False
    record, cursor = snapshot.record, snapshot.items[-1][1]
    return bool(cursor < (record["responses"] if "responses" in record else record["done"][-1][1]))


def read_to_end(snapshot: Snapshot) -> bool:
    return snapshot.ended and not has_more(snapshot)


def until_reread(snapshot: Snapshot) -> float:
    """News can be missed, and with no worker up it takes a read to end a job at its deadline."""
    return min(REREAD_SECONDS, float(snapshot.record["deadline_at"] - snapshot.now_ms) / 1000 + 0.001)


def _cursor(after: object) -> int:
    if after is None:
        return 0
    if not (isinstance(after, str) and after.isascii() and after.isdecimal() and len(after) < 14):
        raise InvalidInput(f"after must be the cursor of a part, not {after!r:.80}")
    return int(after)
