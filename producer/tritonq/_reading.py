"""Follows jobs until they end, and reads their output as it is committed."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Generator, Iterator, Sequence

from tritonq._errors import InvalidInput, JobFailed, TritonqError, WaitTimeout
from tritonq._format import SORTABLE_ROWS, Piece, Unreadable
from tritonq._merge import Merger, RowOrder, response_part
from tritonq._options import timeout_seconds
from tritonq._results import Part, Result
from tritonq._status import JobStatus, error_of, model_version, to_status
from tritonq._steps import Pause, Steps
from tritonq._store import blocks
from tritonq._store.connection import Outage
from tritonq._store.events import Events, Watch
from tritonq._store.jobs import JobStore, Record, Snapshot, check_format, not_found

_REREAD_SECONDS = 2.0
_OUTAGE_SECONDS = 0.5
_JOBS_A_READ = 256
_Item = tuple[int, int, Piece, int]
"""The cursors before and after a piece, the piece, and its attempt."""


class Reader:
    """One call of `wait`, `result`, `results` or `stream`, with its timeout."""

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
                for before, stop, piece, attempt in self._pieces(snapshot, resumed_at):
                    if piece.response:
                        yield response_part(stop, attempt, piece)
                    else:
                        yield from order.add(before, stop, piece)
                if snapshot.items:
                    cursor = snapshot.items[-1][1]
                if _read_to_end(snapshot):
                    break
                if not snapshot.items:
                    yield self._pause(watch, snapshot)
        if error := error_of(snapshot.record):
            raise error

    def result(self, job_id: str, *, partial: bool = False) -> Steps[Result]:
        if partial:
            collector = yield from self._collect_committed(job_id)
        else:
            (collector,) = yield from self._collect([job_id], stop_at_error=True)
        yield collector.result()

    def results(self, ids: Sequence[str], *, keep_errors: bool) -> Steps[list[Result | TritonqError]]:
        outcomes: dict[str, Result | TritonqError] = {}
        distinct = list(dict.fromkeys(ids))
        for start in range(0, len(distinct), _JOBS_A_READ):
            some = distinct[start : start + _JOBS_A_READ]
            for collector in (yield from self._collect(some, stop_at_error=not keep_errors)):
                outcomes[collector.job_id] = collector.error or collector.result()
        yield [outcomes[job_id] for job_id in ids]

    def cursor_before(self, record: Record, row: int) -> int:
        """A cursor from which on every row from `row` up is still to come."""
        if "responses" in record or "sequences" in record or row <= SORTABLE_ROWS:
            return 0
        return blocks.piece_start(self._store.redis, record["id"], row - SORTABLE_ROWS)

    def _collect_committed(self, job_id: str) -> Generator[Pause, None, _Collector]:
        """Whatever is committed when the job ends or the wait runs out."""
        collector = _Collector(job_id)
        with Watch(self._events, [job_id]) as watch:
            snapshot = yield from self._read_one(watch, job_id, None)
            while not snapshot.ended and self._time_left() > 0:
                yield Pause(watch, min(self._time_left(), _until_reread(snapshot)))
                snapshot = yield from self._read_one(watch, job_id, None)
            while True:
                snapshot = yield from self._read_one(watch, job_id, collector.cursor, holes=True)
                collector.add(snapshot, self._pieces(snapshot))
                if not _has_more(snapshot):
                    return collector

    def _collect(
        self, ids: Sequence[str], *, stop_at_error: bool
    ) -> Generator[Pause, None, list[_Collector]]:
        """Merges these jobs' output while they run. After a pause it reads only the jobs with news."""
        collectors = [_Collector(job_id) for job_id in ids]
        due, unfinished, closely = collectors, collectors, self._time_left() <= 0
        reread_at = time.monotonic() + _REREAD_SECONDS
        with Watch(self._events, ids) as watch:
            while True:
                if not closely:
                    due = yield from self._glance_at(watch, due)
                if due:
                    due = yield from self._read_on(watch, due)
                if stop_at_error and (error := next((c.error for c in unfinished if c.error), None)):
                    raise error
                if not (unfinished := [c for c in unfinished if not c.finished]):
                    return collectors
                while not due:
                    soonest = min(_until_reread(c.latest) for c in unfinished if c.latest)
                    yield Pause(watch, max(0, min(soonest, self._time_left())))
                    news = watch.take_news()
                    closely = not news or time.monotonic() >= reread_at or self._time_left() <= 0
                    if closely:
                        news, reread_at = watch.ids, time.monotonic() + _REREAD_SECONDS
                    due = [c for c in unfinished if c.job_id in news]

    def _glance_at(self, watch: Watch, due: list[_Collector]) -> Generator[Pause, None, list[_Collector]]:
        """Returns those that need a full read."""
        fresh, unclear = [c for c in due if not c.cursor], [c for c in due if c.cursor]
        glance = functools.partial(self._store.glance, [c.job_id for c in fresh])
        for collector, snapshot in zip(
            fresh, (yield from self._outlast(watch, glance)) if fresh else (), strict=True
        ):
            if snapshot and (snapshot.ended or self._time_left() > 0):
                self._advance(collector, snapshot)
            else:
                unclear.append(collector)
        return unclear

    def _read_on(self, watch: Watch, due: list[_Collector]) -> Generator[Pause, None, list[_Collector]]:
        """Returns those that one reply had no room for."""
        # A failover may rewrite the end of a log of responses, so that is read only when it is final.
        ids, cursors = [c.job_id for c in due], [c.cursor for c in due]
        snapshots = yield from self._outlast(
            watch, functools.partial(self._store.read, ids, cursors, settled=True)
        )
        for collector, snapshot in zip(due, snapshots, strict=False):
            self._advance(collector, snapshot)
        return [c for c in due[: len(snapshots)] if c.behind] + due[len(snapshots) :]

    def _advance(self, collector: _Collector, found: Snapshot | None) -> None:
        try:
            snapshot = visible(found, collector.job_id, self._owner)
            if error := error_of(snapshot.record):
                raise error
            if not snapshot.ended and self._time_left() <= 0:
                raise self._timed_out(snapshot)
            collector.add(snapshot, self._pieces(snapshot))
        except Outage:
            if self._time_left() <= 0:
                raise
            collector.latest = None  # Nothing was merged, so the next read starts at the same place.
        except TritonqError as error:
            if collector.cursor and isinstance(error, JobFailed) and found and not found.record.get("error"):
                collector.start_over(error)
            else:
                collector.error = error

    def _pieces(self, snapshot: Snapshot, resumed_at: int | None = None) -> Iterator[_Item]:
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
        return Pause(watch, min(left, _until_reread(snapshot)))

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


class _Collector:
    """One job's result in the making."""

    def __init__(self, job_id: str) -> None:
        self.job_id = job_id
        self.cursor = 0
        self.latest: Snapshot | None = None
        self.error: TritonqError | None = None
        self._merger: Merger
        self._started_over = False

    @property
    def finished(self) -> bool:
        return self.error is not None or (self.latest is not None and _read_to_end(self.latest))

    @property
    def behind(self) -> bool:
        return self.error is None and (self.latest is None or _has_more(self.latest))

    def start_over(self, loss: JobFailed) -> None:
        """Once. After a failover, rows that were read may have been committed again in other pieces."""
        self.error = loss if self._started_over else None
        self.cursor, self.latest, self._started_over = 0, None, True

    def add(self, snapshot: Snapshot, items: Iterator[_Item]) -> None:
        if snapshot.items:
            if not self.cursor:
                self._merger = Merger(snapshot.record["rows"])
            for item in items:
                self._merger.add(*item)
            self.cursor = snapshot.items[-1][1]
        self.latest = snapshot

    def result(self) -> Result:
        assert self.latest is not None
        merger = self._merger if self.cursor else Merger(self.latest.record["rows"])
        return merger.result(model_version(self.latest.record))


def visible(snapshot: Snapshot | None, job_id: str, owner: str | None) -> Snapshot:
    """The snapshot, if the job exists for this caller and in a format that we know."""
    if snapshot is None or (owner is not None and snapshot.record.get("owner") != owner):
        raise not_found(job_id)
    check_format(snapshot.record)
    return snapshot


def _has_more(snapshot: Snapshot) -> bool:
    """Whether more is committed past the snapshot's items, which one reply had no room for."""
    if not snapshot.items:
        return False
    record, cursor = snapshot.record, snapshot.items[-1][1]
    return bool(cursor < (record["responses"] if "responses" in record else record["done"][-1][1]))


def _read_to_end(snapshot: Snapshot) -> bool:
    return snapshot.ended and not _has_more(snapshot)


def _until_reread(snapshot: Snapshot) -> float:
    """News can be missed, and with no worker up it takes a read to end a job at its deadline."""
    return min(_REREAD_SECONDS, float(snapshot.record["deadline_at"] - snapshot.now_ms) / 1000 + 0.001)


def _cursor(after: object) -> int:
    if after is None:
        return 0
    if not (isinstance(after, str) and after.isascii() and after.isdecimal() and len(after) < 14):
        raise InvalidInput(f"after must be the cursor of a part, not {after!r:.80}")
    return int(after)
