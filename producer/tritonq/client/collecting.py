"""Gathers whole results, for one job or for many at once."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Generator, Iterator, Sequence

from tritonq.client.assembler import Merger, result_of
from tritonq.client.reader import REREAD_SECONDS, Item, Reader, has_more, read_to_end, until_reread, visible
from tritonq.client.steps import Pause, Steps
from tritonq.core.codec import Piece, Unreadable
from tritonq.core.errors import JobFailed, TritonqError
from tritonq.core.results import Result
from tritonq.core.status import error_of, model_version
from tritonq.store.connection import Outage
from tritonq.store.events import Watch
from tritonq.store.jobs import Snapshot

_JOBS_A_READ = 256


class ResultReader(Reader):
    """Adds `result` and `results`."""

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
            outcomes.update(self._ready(some))
            if others := [job_id for job_id in some if job_id not in outcomes]:
                for collector in (yield from self._collect(others, stop_at_error=not keep_errors)):
                    outcomes[collector.job_id] = collector.error or collector.result()
        yield [outcomes[job_id] for job_id in ids]

    def _ready(self, ids: Sequence[str]) -> Iterator[tuple[str, Result]]:
        """The small results that are there already. Any trouble is left for `_collect` to meet again."""
        with contextlib.suppress(Outage, Unreadable):
            for job_id, found in zip(ids, self._store.glance(ids, {}, patience=0), strict=True):
                if found and found.items and self._owner in (None, found.record.get("owner")):
                    record, piece = found.record, Piece.decode(found.items[0][2])
                    yield job_id, result_of(piece, record["rows"], model_version(record))

    def _collect_committed(self, job_id: str) -> Generator[Pause, None, _Collector]:
        """Whatever is committed when the job ends or the wait runs out."""
        collector = _Collector(job_id)
        with Watch(self._events, [job_id]) as watch:
            snapshot = yield from self._read_one(watch, job_id, None)
            while not snapshot.ended and self._time_left() > 0:
                yield Pause(watch, min(self._time_left(), until_reread(snapshot)))
                snapshot = yield from self._read_one(watch, job_id, None)
            while True:
                snapshot = yield from self._read_one(watch, job_id, collector.cursor, holes=True)
                collector.add(snapshot, self._pieces(snapshot))
                if not has_more(snapshot):
                    return collector

    def _collect(
        self, ids: Sequence[str], *, stop_at_error: bool
    ) -> Generator[Pause, None, list[_Collector]]:
        """Merges these jobs' output while they run. After a pause it reads only the jobs with news."""
        collectors = [_Collector(job_id) for job_id in ids]
        due, unfinished, closely = collectors, collectors, self._time_left() <= 0
        reread_at = time.monotonic() + REREAD_SECONDS
        with Watch(self._events, ids) as watch:
            if (fresh := min(self._events.seconds_fresh(ids), self._time_left())) > 0:
                yield Pause(watch, fresh)
                watch.take_news()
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
                    soonest = min(until_reread(c.latest) for c in unfinished if c.latest)
                    yield Pause(watch, max(0, min(soonest, self._time_left())))
                    news = watch.take_news()
                    closely = not news or time.monotonic() >= reread_at or self._time_left() <= 0
                    if closely:
                        news, reread_at = watch.ids, time.monotonic() + REREAD_SECONDS
                    due = [c for c in unfinished if c.job_id in news]

    def _glance_at(self, watch: Watch, due: list[_Collector]) -> Generator[Pause, None, list[_Collector]]:
        """Returns those that need a full read."""
        fresh, unclear = [c for c in due if not c.cursor], [c for c in due if c.cursor]
        glance = functools.partial(self._store.glance, [c.job_id for c in fresh], watch.enclosed)
        snapshots = (yield from self._outlast(watch, glance)) if fresh else []
        for collector, snapshot in zip(fresh, snapshots, strict=True):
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
            collector.latest = None  # The next read starts after the last piece that was merged.
        except TritonqError as error:
            if collector.cursor and isinstance(error, JobFailed) and found and not found.record.get("error"):
                collector.start_over(error)
            else:
                collector.error = error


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
        return self.error is not None or (self.latest is not None and read_to_end(self.latest))

    @property
    def behind(self) -> bool:
        return self.error is None and (self.latest is None or has_more(self.latest))

    def start_over(self, loss: JobFailed) -> None:
        """Once. After a failover, rows that were read may have been committed again in other pieces."""
        self.error = loss if self._started_over else None
        self.cursor, self.latest, self._started_over = 0, None, True

    def add(self, snapshot: Snapshot, items: Iterator[Item]) -> None:
        if snapshot.items:
            if not self.cursor:
                self._merger = Merger(snapshot.record["rows"])
            for item in items:
                self._merger.add(*item)
                self.cursor = item[1]
            self.cursor = snapshot.items[-1][1]
        self.latest = snapshot

    def result(self) -> Result:
        assert self.latest is not None
        merger = self._merger if self.cursor else Merger(self.latest.record["rows"])
        return merger.result(model_version(self.latest.record))
