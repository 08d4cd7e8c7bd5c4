"""Waits for jobs and reads their results, for the clients, the gateway and the CLI."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tritonq.client.assembler import ResultAssembler, RowAssembler, StreamAssembler, single_piece_result
from tritonq.client.feed import OUTAGE_SECONDS, Feed, FollowedJob
from tritonq.client.steps import Steps, Waits
from tritonq.core.codec import SORTABLE_ROWS
from tritonq.core.cursor import Cursor
from tritonq.core.errors import InvalidInput, TritonqError, WaitTimeout
from tritonq.core.job_ids import is_older_than
from tritonq.core.options import timeout_seconds
from tritonq.core.record import JobRecord, Snapshot
from tritonq.core.results import Part, Result
from tritonq.core.status import JobStatus
from tritonq.store.events import Events, Watch
from tritonq.store.reads import MISSING, JobReads, ReadMode

_JOBS_PER_READ = 256
_MIN_AGE_SECONDS = 0.01
"""A job younger than this has seldom ended, so a look for a ready result would waste a read."""
_STATUS = ReadMode()
_STREAM = ReadMode("always", "always")
_RESULT = ReadMode("always", "at_end")  # Until the job ends, a failover may rewrite its last responses.
_COMMITTED = ReadMode("always", "always", skip_gaps=True)
_COMMITTED_AT_END = ReadMode("at_end", "at_end", skip_gaps=True)


class ResultReader:
    """Serves one call of a waiting method. Its timeout starts when it is made."""

    def __init__(self, store: JobReads, events: Events, timeout: object) -> None:
        self._store, self._events = store, events
        self._timeout = timeout_seconds(timeout)
        self._give_up_at = time.monotonic() + self._timeout

    @property
    def time_left(self) -> float:
        return self._give_up_at - time.monotonic()

    def watch(self, job_id: str) -> Watch:
        return Watch(self._events, [job_id])

    def follow(self, cursors: Mapping[str, int], mode: ReadMode) -> Feed:
        return Feed(self._store, self._events, cursors, mode, self._give_up_at)

    def wait(self, job_id: str, *, raise_timeout: bool = True) -> Steps[JobStatus]:
        snapshot = yield from self.wait_for_end(job_id)
        if raise_timeout and not snapshot.record.ended:
            raise self._timeout_error(snapshot)
        yield snapshot.status()

    def stream(self, job_id: str, after: str | None) -> Steps[Part]:
        resumed_at, assembler = _parse_cursor(after), StreamAssembler()
        with self.follow({job_id: 0}, _STREAM) as feed:
            feed.resume(resumed_at)
            while jobs := (yield from feed.read()):
                (job,) = jobs
                if job.error:
                    break
                if job.latest().loss == MISSING and job.cursor == resumed_at.position > 0:
                    message = f"after={after} is no cursor of this job: pass a part's cursor"
                    raise InvalidInput(message, job_id=job_id)
                for item in job.latest().items:
                    yield from assembler.add(item)
        self._snapshot_or_raise(job, feed)

    def check_cursor(self, job_id: str, cursor: Cursor) -> Steps[Snapshot]:
        """Yields the job, or raises if a stream cannot be resumed at this cursor."""
        with self.follow({job_id: 0}, _STATUS) as feed:
            feed.resume(cursor)
            snapshot = (yield from feed.read())[0].latest()
        yield snapshot

    def result(self, job_id: str, *, partial: bool = False) -> Steps[Result]:
        if partial:
            snapshot = yield from self.wait_for_end(job_id, with_output=True)
            rows = ResultAssembler(0, snapshot.record.rows)
            yield rows.result((yield from self.read_committed(snapshot, rows)).model_version)
        else:
            yield (yield from self._collect([job_id], keep_errors=False))[job_id]

    def results(self, ids: Sequence[str], *, keep_errors: bool) -> Steps[list[Result | TritonqError]]:
        distinct = list(dict.fromkeys(ids))
        outcomes: dict[str, Result | TritonqError] = {}
        for start in range(0, len(distinct), _JOBS_PER_READ):
            outcomes |= yield from self._collect(distinct[start : start + _JOBS_PER_READ], keep_errors)
        yield [outcomes[job_id] for job_id in ids]

    def is_whole(self, job_id: str) -> Steps[bool]:
        """Yields whether a job's output is one answer, whose axis 0 need not be rows."""
        snapshot = yield from self.wait_for_end(job_id, with_output=True)
        yield any(item.piece.whole for item in snapshot.items)

    def wait_for_end(self, job_id: str, *, with_output: bool = False) -> Waits[Snapshot]:
        """Returns the job when it ends or the time is up. `with_output` also fetches its first items."""
        with self.follow({job_id: 0}, _COMMITTED_AT_END if with_output else _STATUS) as feed:
            while True:
                snapshot = (yield from feed.read())[0].latest()
                if snapshot.record.ended or feed.timed_out:
                    return snapshot

    def read_committed(self, snapshot: Snapshot, rows: RowAssembler[Any]) -> Waits[JobRecord]:
        """Gives an assembler all its rows that are committed by now. Returns the job's latest record."""
        record = snapshot.record
        for item in snapshot.items:
            rows.add(item)
        if snapshot.items and (rows.complete or not snapshot.has_more):
            return record
        with self.follow(
            {record.id: snapshot.cursor or self._cursor_before(record, rows.start)}, _COMMITTED
        ) as feed:
            while True:
                snapshot = (yield from feed.read())[0].latest()
                for item in snapshot.items:
                    rows.add(item)
                if rows.complete or not snapshot.has_more:
                    return snapshot.record
                yield feed.yield_thread()

    def _collect(self, ids: Sequence[str], keep_errors: bool) -> Waits[dict[str, Any]]:
        """Assembles the jobs' output while they run. Returns each job's result, or its error."""
        assemblers: dict[str, ResultAssembler] = {}
        outcomes: dict[str, Result | TritonqError] = {**self._ready_results(ids)}
        if len(outcomes) == len(ids):
            return outcomes
        with self.follow({job_id: 0 for job_id in ids if job_id not in outcomes}, _RESULT) as feed:
            while jobs := (yield from feed.read()):
                for job in jobs:
                    try:
                        snapshot = self._snapshot_or_raise(job, feed)
                    except TritonqError as error:
                        if not keep_errors:
                            raise
                        outcomes[job.id] = job.error = error
                        continue
                    for item in snapshot.items:
                        if job.id not in assemblers:
                            assemblers[job.id] = ResultAssembler(0, snapshot.record.rows)
                        assemblers[job.id].add(item)
                    if snapshot.record.ended and not snapshot.has_more:
                        outcomes[job.id] = assemblers.pop(job.id).result(snapshot.record.model_version)
        return outcomes

    def _ready_results(self, ids: Sequence[str]) -> dict[str, Result]:
        """Returns the small results that one read finds, which is quicker than following their jobs."""
        results: dict[str, Result] = {}
        may_read_again = self._store.redis.ever_reached and self.time_left > OUTAGE_SECONDS
        if may_read_again and is_older_than(ids[0], _MIN_AGE_SECONDS):
            with suppress(TritonqError):  # The feed gets the same error, and retries or raises it.
                for job_id, snapshot in self._store.read_small(ids, {}, patience=0).items():
                    if (result := single_piece_result(self._store.check(job_id, snapshot))) is not None:
                        results[job_id] = result
        return results

    def _snapshot_or_raise(self, job: FollowedJob, feed: Feed) -> Snapshot:
        """Raises what keeps the caller from the job's result. The job's own error comes first."""
        if job.snapshot:
            job.snapshot.record.raise_if_failed()
        snapshot = job.latest()
        if feed.timed_out and not snapshot.record.ended:
            raise self._timeout_error(snapshot)
        return snapshot

    def _cursor_before(self, record: JobRecord, row: int) -> int:
        """Returns a cursor that comes before every row from `row` on."""
        if record.responses or record.sequences or row <= SORTABLE_ROWS:
            return 0
        return self._store.piece_start(record.id, row - SORTABLE_ROWS)

    def _timeout_error(self, snapshot: Snapshot) -> WaitTimeout:
        record, why = snapshot.record, f" ({snapshot.detail})" if snapshot.detail else ""
        return WaitTimeout(
            f"job {record.id} is still {record.state} after a wait of {self._timeout:g} s, with "
            f"{record.rows_done:,} of {record.rows:,} rows done{why}; it goes on",
            job_id=record.id,
        )


def _parse_cursor(after: object) -> Cursor:
    if (cursor := Cursor() if after is None else Cursor.parse(after)) is None:
        raise InvalidInput(f"after must be the cursor of a part, not {after!r:.80}")
    return cursor
