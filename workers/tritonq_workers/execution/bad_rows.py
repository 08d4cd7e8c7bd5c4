"""Finds the bad rows in chunks that keep failing, by halving them.

The task holds all of the model's permits and sends one call at a time, so no other call can cause a failure.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from tritonq_workers.execution.calls import Call
from tritonq_workers.execution.context import TaskContext
from tritonq_workers.execution.in_flight import CallResult
from tritonq_workers.execution.retry_policy import Action, Decision
from tritonq_workers.planning.chunks import Chunk, ChunkKind, ClaimedJob
from tritonq_workers.planning.validation import JobRejected
from tritonq_workers.triton.failures import Cause, Failure

_HOLD_MODEL_SECONDS = 1.0
_SAMPLE_ROWS, _GOOD_ROW_TRIES, _MOST_CRASHING_ROWS = 32, 3, 8
_TIMEOUT_FACTOR = 4


class _Deferred(Exception):
    """The rest of the search is left to a later task."""


class BadRowSearch:
    def __init__(self, context: TaskContext) -> None:
        self._context, self._in_flight, spec = context, context.in_flight, context.planner.spec
        self._until = context.clock() + _HOLD_MODEL_SECONDS
        self._good_rows: dict[ClaimedJob, Chunk] = {}
        self._replica = replica = context.in_flight.pick_replica()
        self._was_alive = bool(replica and not replica.has_failed_since_loading(spec.name, spec.version))

    def run(self) -> None:
        with contextlib.suppress(_Deferred):
            for chunk in self._context.chunks():
                for part in chunk.halves() if chunk.divisible else [chunk]:
                    self._search(part)

    def _search(self, failing_chunk: Chunk) -> None:
        attempts, timeout_factor = self._context.claim.attempts, 1
        while True:
            if not (chunk := failing_chunk.still_wanted()):
                return
            call, failure = self._call(chunk, timeout_factor)
            if not (failure and chunk.still_wanted()):
                break
            decision = self._context.decide(call, failure, attempts, model_was_alive=self._was_alive)
            if decision.action is not Action.RETRY:
                self._act(decision, call, failure)
                break
            # A call that timed out may still be running, and the next one would queue behind it.
            timeout_factor = _TIMEOUT_FACTOR if failure.cause is Cause.TIMEOUT else 1
            attempts = decision.attempts
            self._in_flight.wait_next(self._context.clock() + decision.delay)
        # The time is checked only after a row is settled, so that every task makes progress.
        if self._context.clock() > self._until:
            raise _Deferred

    def _act(self, decision: Decision, call: Call, failure: Failure) -> None:
        if decision.action is Action.HALVE:
            for half in call.chunk.halves():
                self._search(half)
        elif decision.action is Action.BLAME_ROW and not self._confirm_bad(call, failure):
            row = call.chunk.segments[0].row_numbers[0]
            message = f"the model fails on row {row} and on every other row tried: {failure.message}"
            self._context.buffer.fail([call.chunk.job], failure.job_error_code, message, row)
        else:
            self._context.carry_out(decision, call, failure)
        if failure.cause.is_crash or failure.cause.is_transient:
            raise _Deferred

    def _confirm_bad(self, call: Call, failure: Failure) -> bool:
        """Returns whether the row is at fault: another row of its job passes, or there is none to try."""
        job = call.chunk.job
        has_good_row = job in self._good_rows or job.record.known_good_row is not None
        if failure.cause.is_crash:
            return has_good_row or job.rows_failed < _MOST_CRASHING_ROWS
        # A model that calls a row invalid is believed, unless that could skip all the rows of a large job.
        may_skip_many = self._context.planner.options.skip_bad_rows and job.record.rows > _SAMPLE_ROWS
        believed = failure.cause is Cause.INVALID and (has_good_row or not may_skip_many)
        if believed or call.chunk.size == job.record.rows:
            return True
        tried = False
        for other in self._other_rows(job):
            tried, problem = True, self._call(replace(other, sequence_id=None), store_answers=False).failure
            if problem is None:
                return True
            if problem.cause.is_crash:
                self._context.carry_out(Decision(Action.SEARCH), call, problem)
            if problem.cause.is_crash or (problem.cause.is_transient and other.still_wanted()):
                raise _Deferred
        return not tried

    def _other_rows(self, job: ClaimedJob) -> Iterator[Chunk]:
        """Yields a row that has passed, a few times. If there is none, yields rows from all over the job."""
        if job in self._good_rows:
            yield from [self._good_rows[job]] * _GOOD_ROW_TRIES
            return
        rows, good_row = job.record.rows, job.record.known_good_row
        step = -(-rows // _SAMPLE_ROWS)
        for start in range(0, rows, step)[::-1] if good_row is None else [good_row] * _GOOD_ROW_TRIES:
            stop = min(rows, start + step) if job.record.sequences else start + 1
            with contextlib.suppress(JobRejected, StopIteration):  # Its block may have been freed.
                yield next(self._context.planner.chunks_in(job, (start, stop)))

    def _call(self, chunk: Chunk, timeout_factor: int = 1, *, store_answers: bool = True) -> CallResult:
        if self._replica is None:
            raise _Deferred
        timeout = timeout_factor * self._context.planner.settings.request_timeout
        self._in_flight.send(chunk, self._replica, timeout, store_answers=store_answers)
        result = self._in_flight.wait_next()
        assert result is not None
        if result.failure:
            self._in_flight.counts["retries"] += 1
        for segment in () if result.failure else chunk.segments:
            is_batch = chunk.kind is ChunkKind.BATCH
            self._good_rows[segment.job] = Chunk(chunk.kind, [segment.cut(0, 1)]) if is_batch else chunk
        return result
