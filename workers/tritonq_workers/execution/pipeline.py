"""The ordinary way to run a context: one pass over its chunks, with several in flight.

A chunk that fails is retried in a later context, so that the worker never sleeps through a backoff.
"""

from tritonq_workers.execution.context import TaskContext
from tritonq_workers.execution.in_flight import CallResult
from tritonq_workers.execution.retry_policy import Action
from tritonq_workers.planning.limits import SLICE_SECONDS, next_limit, slice_rows

_SEND_FOR_SECONDS = 2 * SLICE_SECONDS
_MOST_CONSECUTIVE_FAILURES = 8


class Pipeline:
    def __init__(self, context: TaskContext) -> None:
        self._context, self._claim, self._in_flight = context, context.claim, context.in_flight
        self._clock = context.clock
        self._started_at = context.clock()
        self._rows_answered = self._consecutive_failures = 0
        self._ran_out_of_permits = self._triton_busy = self._stopped = False

    def run(self) -> None:
        context, in_flight = self._context, self._in_flight
        if not self._send_all() and len(in_flight) and not self._stopped:
            self._split_task()
        while len(in_flight):
            # A task that ends soon keeps its permits for its job's next task, ahead of lower priorities.
            if self._clock() - self._started_at > _SEND_FOR_SECONDS:
                context.state.permits = len(in_flight)
            self._handle(in_flight.wait_next())
        context.outcome.slice_rows = self._slice_rows()
        if in_flight.counts["chunks"] or self._triton_busy:
            latency = in_flight.seconds_in_triton / max(1, in_flight.counts["chunks"])
            wants_more = self._ran_out_of_permits or (self._claim.is_slice and not self._consecutive_failures)
            context.outcome.limit = next_limit(
                self._claim.limit, latency, wants_more=wants_more, triton_busy=self._triton_busy
            )

    def _send_all(self) -> bool:
        """Returns whether every chunk was sent before the task's time was up."""
        claim, in_flight = self._claim, self._in_flight
        # A large job's first task sends one round and splits at once, so that other workers can start too.
        is_first_slice = claim.is_slice and not (claim.attempts or self._context.jobs[0].record.slice_rows)
        until = self._started_at + (0 if is_first_slice else _SEND_FOR_SECONDS)
        for sent, planned in enumerate(self._context.chunks()):
            while len(in_flight) >= claim.permits and self._clock() < until:
                self._ran_out_of_permits = True
                self._handle(in_flight.wait_next(until))
            if self._stopped or (sent >= claim.permits and self._clock() >= until):
                return False
            if chunk := planned.still_wanted():
                if not (replica := in_flight.pick_replica()):
                    self._stopped = True
                    return False
                in_flight.send(chunk, replica, self._context.planner.settings.request_timeout)
        return True

    def _split_task(self) -> None:
        """Gives the rows that have not been sent to other workers, while this task waits for its calls."""
        self._context.buffer.commit()
        keep = [span for call in self._in_flight.calls for span in call.chunk.spans]
        keep += [span for retry in self._context.outcome.retries for span in retry.spans]
        self._context.state.lease.split_task(keep, self._slice_rows(), permits=len(self._in_flight))

    def _slice_rows(self) -> int | None:
        job, *others = self._context.state.jobs
        if others or (chunk_rows := self._context.planner.typical_chunk_rows(job)) is None:
            return None
        speed = self._rows_answered / (self._clock() - self._started_at)
        return slice_rows(speed, job.row_bytes, chunk_rows, self._claim.permits)

    def _handle(self, result: CallResult | None) -> None:
        if result is None:
            return
        call, failure = result
        self._rows_answered += 0 if failure else call.chunk.size
        self._consecutive_failures = self._consecutive_failures + 1 if failure else 0
        if failure and call.chunk.still_wanted():
            self._in_flight.counts["retries"] += 1
            decision = self._context.decide(call, failure, self._claim.attempts)
            self._context.carry_out(decision, call, failure)
            self._triton_busy |= decision.action is Action.WAIT
        failing = self._consecutive_failures >= _MOST_CONSECUTIVE_FAILURES
        self._stopped |= failing or self._triton_busy or self._context.outcome.pause is not None
