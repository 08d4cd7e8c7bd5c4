"""Finds the rows that crash, break or hang a model.

Halving would cost a restart or a hang for each step, so rows go one at a time, and each only while the
replica is known to answer. The task holds all of the model's permits, so no other call can be the cause.
"""

import random
from dataclasses import replace

from tritonq_workers.execution.calls import Call
from tritonq_workers.execution.context import TaskContext
from tritonq_workers.execution.in_flight import CallResult
from tritonq_workers.execution.probes import MAY_BE_BROKEN, as_crash, found_broken, hang_wait
from tritonq_workers.execution.retry_policy import Action, Decision, Search
from tritonq_workers.execution.search import HOLD_MODEL_SECONDS, Deferred, RowSearch, single_rows
from tritonq_workers.planning.chunks import Chunk, ClaimedJob
from tritonq_workers.triton.failures import Cause, Failure

_MOST_CRASHING_ROWS, _MOST_TIMEOUTS, _LATE_ANSWERS = 8, 3, 2


class HarmfulRowSearch(RowSearch):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self._settings = context.planner.settings
        self._answers = False
        """Whether the replica is known to work, with no abandoned call ahead of ours."""
        self._timed_out: list[ClaimedJob] = []
        """The job of each row that has timed out alone."""

    def _search(self) -> None:
        for chunk in self._context.chunks():
            rows = single_rows(chunk)
            for row in rows:
                if row.still_wanted():
                    self._try(row, other=random.choice(rows))

    def _try(self, row: Chunk, other: Chunk) -> None:
        attempts = self._context.claim.attempts
        if not self._answers:
            attempts += self._wait_for_model(row, other)
            # The rows behind one that hangs get their turn before it is sent again.
            self._started_at = self._clock()
        call, failure = self._call(row)
        if failure is None:
            self._answers = True
        elif row.still_wanted():
            self._judge(call, failure, attempts)
        else:
            raise Deferred
        if self._answers and self._clock() - self._started_at > HOLD_MODEL_SECONDS:
            raise Deferred

    def _judge(self, call: Call, failure: Failure, attempts: int) -> None:
        answered, self._answers, job = self._answers, False, call.chunk.job
        if failure.cause in MAY_BE_BROKEN and found_broken(self._probe()):
            failure = as_crash(failure, self._replica)
        if failure.breaks_gpu and not self._health.good_rows.find(self._spec):
            answered = False  # Triton's statistics count an error that a Python model returns as a success.
        cause = failure.cause
        if not (cause.is_crash or cause.is_transient or cause is Cause.TIMEOUT):
            # This is an ordinary error, which the other search can judge.
            self._context.carry_out(Decision(Action.SEARCH), call, failure)
            self._answers = answered
            return
        decision = self._context.decide(call, failure, attempts, model_was_alive=answered)
        is_blamed = decision.action is Action.BLAME_ROW
        if is_blamed and job.rows_failed >= _MOST_CRASHING_ROWS and not self._has_good_row(job):
            row = call.chunk.segments[0].row_numbers[0]
            message = f"the model fails on row {row} and on every other row tried: {failure.message}"
            self._context.buffer.fail([job], failure.job_error_code, message, row)
        else:
            self._context.carry_out(decision, call, failure)
        if cause is not Cause.TIMEOUT or not answered:
            raise Deferred
        self._timed_out.append(job)
        if len(self._timed_out) == _MOST_TIMEOUTS:
            if not (
                self._health.good_rows.find(self._spec) or any(map(self._has_good_row, self._context.jobs))
            ):
                self._fail_as_slow(list(self._context.jobs))
            elif set(self._timed_out) == {job} and not self._has_good_row(job):
                self._fail_as_slow([job])
            raise Deferred

    def _wait_for_model(self, row: Chunk, other: Chunk) -> int:
        """Finds out whether the replica answers. Returns how many timeouts that has cost `row`."""
        may_hang = self._context.claim.search == Search.TIMEOUTS or bool(self._timed_out)
        if result := self._probe_patiently():
            if result.failure:
                if found_broken(result) and not self._in_flight.working_replicas:
                    self._replace_good_row(other)
                raise self._give_way(result.call, result.failure)
            self._answers = True
        elif may_hang:
            return self._wait_with(row)
        else:
            self._answers = not self._replica.has_failed_since_loading(self._spec.name, self._spec.version)
        return 0

    def _replace_good_row(self, row: Chunk) -> None:
        """The remembered row may itself have gone bad. An answer to another clears the replica."""
        call, failure = self._call(replace(row, sequence_id=None), store_answers=False)
        if failure is None:
            self._health.good_rows.remember(call)

    def _probe_patiently(self) -> CallResult | None:
        """Waits out a hang, unless another replica works. A model that only ever answers late is too slow."""
        result = self._probe()
        for _ in range(_LATE_ANSWERS):
            if not _is_timeout(result):
                return result
            if self._in_flight.working_replicas in ([], [self._replica]):
                result = self._probe(hang_wait(self._settings))
            if result and result.failure and _is_timeout(result):
                self._health.report_broken(self._spec, self._replica, result.failure.message)
            if not result or result.failure:
                return result
            result = self._probe()
        if _is_timeout(result):
            self._health.good_rows.forget(self._spec)
            self._fail_as_slow(list(self._context.jobs))
            raise Deferred
        return result

    def _wait_with(self, row: Chunk) -> int:
        """With no good row to probe with, the next row itself waits for the hang to end."""
        self._send(row, hang_wait(self._settings), store_answers=False)
        result = self._in_flight.wait_next()
        assert result is not None
        call, failure = result
        if not row.still_wanted():
            raise Deferred
        if failure and failure.cause is Cause.TIMEOUT:
            failure = replace(failure, message=self._too_slow())
        if failure and (failure.cause.is_crash or failure.cause.is_transient or _is_timeout(result)):
            self._judge(call, failure, self._context.claim.attempts)
        self._answers = True
        return int(call.heard_at - call.sent_at > self._settings.request_timeout)

    def _fail_as_slow(self, jobs: list[ClaimedJob]) -> None:
        self._context.buffer.fail(jobs, "model_error", self._too_slow())

    def _too_slow(self) -> str:
        return (
            f"model {self._spec.name!r} gives no answer within {self._settings.request_timeout:g} s, even "
            "for a single row: raise request_timeout in the workers' settings, and the timeout of any proxy"
        )


def _is_timeout(result: CallResult | None) -> bool:
    return bool(result and result.failure and result.failure.cause is Cause.TIMEOUT)
