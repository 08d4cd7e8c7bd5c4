"""The ordinary way to run a task: one pass over its chunks, with several in flight.

A chunk that fails is retried in a later task, so that the worker never sleeps through a backoff.
"""

from dataclasses import replace

from tritonq_workers.execution.bursts import burst_size
from tritonq_workers.execution.calls import Call
from tritonq_workers.execution.context import TaskContext
from tritonq_workers.execution.in_flight import CallResult
from tritonq_workers.execution.probes import MAY_BE_BROKEN, as_crash, found_broken, probe
from tritonq_workers.execution.retry_policy import Action
from tritonq_workers.planning.chunks import ChunkKind
from tritonq_workers.planning.limits import EXTENSION_BYTES, SEND_FOR_SECONDS, SLICE_BYTES, slice_rows
from tritonq_workers.triton.failures import Cause, Failure

_MOST_CONSECUTIVE_FAILURES = 8
_EXTEND_FOR_SECONDS = 2.0
"""A slice ends now and then, because only a new task reports its counts and looks at the model again."""


class Pipeline:
    def __init__(self, context: TaskContext) -> None:
        self._context, self._in_flight = context, context.in_flight
        self._clock, self._health, self._spec = context.clock, context.in_flight.health, context.planner.spec
        self._started_at = context.clock()
        self._rows_answered = self._consecutive_failures = 0
        self._triton_busy = self._stopped = False
        self._unexplained: list[tuple[Call, Failure]] = []
        """The errors that get their decision once the replica has been checked."""

    def run(self) -> None:
        context, in_flight = self._context, self._in_flight
        if self._health.broken and not in_flight.working_replicas and (replica := in_flight.pick_replica()):
            probe(context, replica)  # If it has recovered, this task's errors count again.
        if not self._send_all() and len(in_flight) and not self._stopped:
            self._split_task()
        while len(in_flight):
            # A task that ends soon keeps its permits for its job's next task, ahead of lower priorities.
            if self._clock() - self._started_at > SEND_FOR_SECONDS:
                context.state.last_calls = len(in_flight)
            self._handle(in_flight.wait_next())
        if not context.claim.is_slice:
            context.buffer.commit()  # Small jobs need not wait for the bookkeeping, or for a probe.
        context.outcome.slice_rows = self._slice_rows()
        self._explain_errors()
        if self._triton_busy:
            in_flight.load.refused = context.claim

    def _send_all(self) -> bool:
        """Returns whether every chunk was sent before the task's time was up."""
        claim, in_flight = self._context.claim, self._in_flight
        # A large job's first task sends one round and splits at once, so that other workers can start too.
        is_first_slice = claim.is_slice and not (claim.attempts or self._context.jobs[0].record.slice_rows)
        # So does a shared task on a slow model, where the rest may get more permits than this task has.
        is_one_round = is_first_slice or (in_flight.load.is_slow and not claim.is_slice)
        if is_one_round:
            return self._send_until(self._started_at)
        while self._send_until(self._clock() + SEND_FOR_SECONDS):
            if not self._take_more_rows():
                return True
        return False

    def _send_until(self, until: float) -> bool:
        """Sends the chunks of the jobs' spans, and at least one round. Returns whether that was all."""
        in_flight, has_sent_a_round = self._in_flight, False
        self._context.planner.burst_size = burst_size(self._context)
        for planned in self._context.chunks():
            has_sent_a_round |= not in_flight.has_room_for(planned)
            while not in_flight.has_room_for(planned) and self._clock() < until:
                self._handle(in_flight.wait_next(until))
            if self._stopped or (has_sent_a_round and self._clock() >= until):
                return False
            if chunk := planned.still_wanted():
                if not (replica := in_flight.pick_replica()):
                    self._stopped = True
                    return False
                in_flight.send(chunk, replica, self._context.planner.settings.request_timeout)
        return True

    def _take_more_rows(self) -> bool:
        """Extends a slice, whose permits would otherwise lie idle while it waits for its last answers."""
        context, in_flight, job = self._context, self._in_flight, self._context.jobs[0]
        if not (context.claim.is_slice and context.planner.kind is ChunkKind.BATCH and job.wanted):
            return False
        is_young = self._clock() - self._started_at < _EXTEND_FOR_SECONDS
        if not (is_young and in_flight.suits_long_slices) or in_flight.counts["retries"]:
            return False
        rows = self._slice_rows(EXTENSION_BYTES)
        if not (rows and (extended := context.state.lease.extend(context.claim, rows, len(in_flight)))):
            return False
        span, in_flight.claim = extended
        job.spans = [span]
        in_flight.free_slot()  # Answers may come so steadily that it never waits.
        return True

    def _split_task(self) -> None:
        """Gives the rows that have not been sent to other workers, while this task waits for its calls."""
        self._context.buffer.commit()
        keep = [span for call in self._in_flight.calls for span in call.chunk.spans]
        keep += [span for retry in self._context.outcome.retries for span in retry.spans]
        keep += [span for call, _ in self._unexplained for span in call.chunk.spans]
        self._context.state.lease.split_task(keep, self._slice_rows(), calls=len(self._in_flight))

    def _slice_rows(self, most_bytes: int = SLICE_BYTES) -> int | None:
        job, *others = self._context.state.jobs
        if others or (chunk_rows := self._context.planner.typical_chunk_rows(job)) is None:
            return None
        speed = self._rows_answered / (self._clock() - self._started_at)
        calls = self._in_flight.load.calls_after(self._context.claim)
        return slice_rows(speed, job.row_bytes, chunk_rows, calls, most_bytes)

    def _handle(self, result: CallResult | None) -> None:
        if result is None:
            return
        call, failure = result
        # A job with bad rows expects errors, so they neither stop its task nor shrink its slices.
        is_expected = failure is None or (
            call.chunk.job.rows_failed > 0 and failure.cause in (Cause.FAULT, Cause.INVALID)
        )
        self._rows_answered += call.chunk.size if is_expected else 0
        self._consecutive_failures = 0 if is_expected else self._consecutive_failures + 1
        if failure and call.chunk.still_wanted():
            self._in_flight.counts["retries"] += 1
            self._handle_failure(call, failure)
        failing = self._consecutive_failures >= _MOST_CONSECUTIVE_FAILURES
        self._stopped |= failing or self._context.outcome.backoff is not None

    def _handle_failure(self, call: Call, failure: Failure) -> None:
        replica, in_flight, attempts = call.replica, self._in_flight, self._context.claim.attempts
        if failure.cause is Cause.TIMEOUT:
            self._stopped = True  # Further calls would queue behind one that hangs.
            if in_flight.working_replicas not in ([], [replica]):
                self._health.report_broken(self._spec, replica, failure.message)
        elif failure.cause in MAY_BE_BROKEN:
            if self._health.is_broken(self._spec, replica):
                cause = Cause.OUTAGE if in_flight.working_replicas else Cause.DECLINED
                failure = replace(as_crash(failure, replica), cause=cause)
            # One error may be chance, so the first is worth a probe only if there is another replica to use.
            elif attempts == 1 or (attempts == 0 and len(in_flight.replicas) > 1):
                self._unexplained.append((call, failure))
                return
        self._decide(call, failure)

    def _explain_errors(self) -> None:
        """Probes each replica that has answered nothing since an error, and then decides on the errors."""
        broken = set()
        for replica, since in {call.replica: call.sent_at for call, _ in self._unexplained}.items():
            answers = self._health.has_answered_since(self._spec, replica, since)
            if not answers and found_broken(probe(self._context, replica)):
                broken.add(replica)
        for call, failure in self._unexplained:
            self._decide(call, as_crash(failure, call.replica) if call.replica in broken else failure)

    def _decide(self, call: Call, failure: Failure) -> None:
        decision = self._context.decide(call, failure, self._context.claim.attempts)
        self._context.carry_out(decision, call, failure)
        if decision.action is Action.WAIT:
            self._stopped = True
            self._triton_busy |= not failure.in_processor
