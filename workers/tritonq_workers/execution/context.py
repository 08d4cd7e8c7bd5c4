"""What the pipeline and the search for bad rows both work with, and how they carry out a retry decision."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tritonq.core.options import to_json
from tritonq.core.record import JobSpan
from tritonq.store.leases import Claim, Retry, TaskOutcome
from tritonq_workers.execution.calls import Call
from tritonq_workers.execution.in_flight import InFlightCalls
from tritonq_workers.execution.result_buffer import ResultBuffer
from tritonq_workers.execution.retry_policy import (
    ATTEMPTS_TO_BLAME,
    Action,
    Decision,
    FailedCall,
    decide,
    wait_delay,
)
from tritonq_workers.execution.runtime import LeaseState
from tritonq_workers.planning.chunks import Chunk, ChunkKind, ClaimedJob, Clock
from tritonq_workers.planning.planner import Planner
from tritonq_workers.triton.failures import Cause, Failure

# What a task can be waiting for, as it is stored.
CAPACITY, PAYLOADS, SEQUENCE_ID, UPLOAD, VERSION = "room", "payloads", "turn", "upload", "version"
_SHARED_REQUEST = "a request that it shared with other tenants failed"
_RESTART = ": restart Triton, or unload and load the model"


def seconds_waited(claim: Claim, reason: str) -> float:
    return claim.waited_ms / 1000 if claim.waiting_for == reason else 0


def wait_for(claim: Claim, reason: str, spans: list[JobSpan], detail: str) -> Retry:
    """Returns the retry for rows that have to wait through no fault of their own."""
    delay_ms = round(1000 * wait_delay(seconds_waited(claim, reason), random.random()))
    return Retry(spans, detail, claim.attempts, claim.exclusive, delay_ms, reason, search=claim.search)


@dataclass
class TaskContext:
    jobs: Sequence[ClaimedJob]
    state: LeaseState
    planner: Planner
    in_flight: InFlightCalls
    buffer: ResultBuffer
    clock: Clock
    outcome: TaskOutcome = field(default_factory=lambda: TaskOutcome(reached_triton=True))
    _retries: dict[object, Retry] = field(default_factory=dict)

    @property
    def claim(self) -> Claim:
        return self.in_flight.claim

    def chunks(self) -> Iterator[Chunk]:
        """Yields the task's chunks. A sequence waits if its id is in use, or they would share state."""
        locked: set[str] = set()
        for chunk in self.planner.chunks(self.jobs, self.buffer.reject):
            if chunk.sequence_id is not None:
                name = to_json(chunk.sequence_id)
                if name in locked or not self.state.lease.lock_sequence_id(name):
                    detail = f"sequence id {name} is in use"
                    self._add_retry(wait_for(self.claim, SEQUENCE_ID, chunk.spans, detail))
                    continue
                locked.add(name)
            yield chunk

    def decide(self, call: Call, failure: Failure, attempts: int, model_was_alive: bool = True) -> Decision:
        wanted, spec = call.chunk.still_wanted() or call.chunk, self.planner.spec
        failed = FailedCall(
            cause=failure.cause,
            attempts=self.claim.attempts if failure.cause.is_transient else attempts,
            waited=seconds_waited(self.claim, CAPACITY),
            searching=bool(self.claim.search),
            exclusive=self.claim.exclusive,
            divisible=wanted.divisible,
            several_jobs=len(call.chunk.by_job()) > 1,
            # A decoupled model answers each request of a batch by itself, unless it raises.
            dynamic_batching=spec.merges_requests
            and not failure.in_processor
            and (failure.fails_whole_batch or not spec.decoupled),
            skip_bad_rows=self.planner.options.skip_bad_rows,
            has_bad_rows=call.chunk.job.rows_failed > 0,
            lost_process=failure.lost_process,
            model_was_alive=model_was_alive,
        )
        return decide(failed, self.planner.settings, random.random())

    def carry_out(self, decision: Decision, call: Call, failure: Failure) -> None:
        """Settles a failed call's rows, or leaves them to a later task."""
        # An error may quote a row, so it goes into the `detail` of no other tenant's job.
        tenants = frozenset(segment.job.record.tenant for segment in call.chunk.segments)
        shown = replace(failure, message=_SHARED_REQUEST) if len(tenants) > 1 else failure
        action, detail = decision.action, self.explain(decision, shown)
        if action is Action.FAIL_JOB:
            self.buffer.fail([call.chunk.job], "model_error", failure.message)
        elif action is Action.BLAME_ROW:
            self.blame(call, failure)
        elif action is not Action.REQUEUE:  # The task's finish requeues all rows that are not in a retry.
            parts = call.chunk.by_job() if decision.split_jobs else [call.chunk]
            for part in parts:
                retry = Retry(part.spans, detail, decision.attempts, delay_ms=round(1000 * decision.delay))
                if action is Action.WAIT:
                    retry.exclusive, retry.waiting_for = self.claim.exclusive, CAPACITY
                    retry.search = self.claim.search
                elif action is Action.SEARCH:
                    retry.exclusive, retry.search = decision.exclusive, decision.search
                    retry.may_crash = failure.cause.is_crash
                # A search draws conclusions about all its jobs, so they must have the same parameters.
                options = part.job.record.request if action is Action.SEARCH else ""
                self._add_retry(retry, (options, tenants), merge=len(parts) == 1)
        if failure.cause is Cause.TIMEOUT:
            self.fail_if_model_is_slow()
        is_outage = failure.cause.is_transient or failure.cause.is_crash or action is Action.REQUEUE
        no_replica = is_outage and not self.in_flight.working_replicas
        # A backoff would also stop the model's other names, which do not need this processor.
        is_turned_away = action is Action.WAIT and not failure.in_processor
        if no_replica or (is_turned_away and not self.in_flight.counts["chunks"]):
            self.outcome.backoff, self.outcome.quotes_call = self.explain(decision, failure), True

    def fail_if_model_is_slow(self) -> None:
        """After a timeout, fails the task's jobs for which the model is already known to be too slow."""
        slow_models, spec = self.in_flight.health.slow_models, self.planner.spec
        if jobs := [job for job in self.jobs if slow_models.is_too_slow_for(spec, job)]:
            self.buffer.fail(jobs, "model_error", self.explain_slow_model())

    def explain_slow_model(self) -> str:
        name, seconds = self.planner.spec.name, self.planner.settings.request_timeout
        return (
            f"model {name!r} gives no answer within {seconds:g} s, even for a single row: "
            "raise request_timeout in the workers' settings, and the timeout of any proxy"
        )

    def explain(self, decision: Decision, failure: Failure) -> str:
        """Returns what `status().detail` says while the rows wait."""
        if failure.cause.is_transient and failure.in_processor:
            return failure.message
        if failure.cause.is_transient:
            return f"Triton cannot take the call now ({failure.message})"
        if failure.cause is Cause.MODEL_DEAD:
            return f"the model's process died or is broken ({failure.message}){_RESTART}"
        if failure.cause.is_crash:
            return f"Triton or the model's process died ({failure.message})"
        if decision.action is Action.REQUEUE:
            return f"the model hangs ({failure.message}){_RESTART}"
        if failure.cause is Cause.TIMEOUT:
            return f"trying each row alone, {decision.attempts + 1} of {ATTEMPTS_TO_BLAME}: {failure.message}"
        if decision.action is Action.RETRY:
            count = f"{decision.attempts} of {self.planner.settings.retries}"
            return f"trying again after an error, {count}: {failure.message}"
        return f"looking for the rows at fault: {failure.message}"

    def _add_retry(self, retry: Retry, apart_by: object = None, *, merge: bool = True) -> None:
        """Rows that are retried in the same way share one new task."""
        way = retry.attempts, retry.exclusive, retry.waiting_for, retry.may_crash, retry.search, apart_by
        if merge and (same := self._retries.setdefault(way, retry)) is not retry:
            same.spans += retry.spans
        else:
            self.outcome.retries.append(retry)

    def blame(self, call: Call, failure: Failure, *, may_skip: bool = True) -> None:
        """Skips the rows of an indivisible chunk, or fails its job."""
        chunk = call.chunk
        if chunk.kind is ChunkKind.WHOLE:
            self.buffer.fail([chunk.job], failure.job_error_code, failure.message)
            return
        rows = [row for segment in chunk.segments for row in segment.row_numbers]
        bad = rows[min(failure.step, len(rows) - 1)]
        message = f"it crashed Triton ({failure.message})" if failure.cause.is_crash else failure.message
        if may_skip and self.planner.options.skip_bad_rows:
            errors = dict.fromkeys(rows, f"its sequence failed at row {bad}: {message}") | {bad: message}
            self.buffer.skip(call, errors, self.planner.empty_outputs())
        else:
            self.buffer.fail([chunk.job], failure.job_error_code, f"row {bad}: {message}", bad)
