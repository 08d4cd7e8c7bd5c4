"""A task's calls in flight. It sends chunks, passes answers to the result buffer, and diagnoses failures."""

import contextlib
import math
import queue
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from tritonq.core.options import InferenceOptions
from tritonq.store.leases import Claim
from tritonq_workers.execution.calls import Call, CallContext, UnaryCall
from tritonq_workers.execution.result_buffer import ResultBuffer
from tritonq_workers.execution.runtime import LeaseState, Runtime
from tritonq_workers.execution.streams import DecoupledCall, DecoupledResponse, SequenceCall
from tritonq_workers.planning.chunks import Chunk, ChunkKind
from tritonq_workers.planning.limits import SEND_FOR_SECONDS, SLICE_BYTES
from tritonq_workers.triton.failures import Cause, Failure
from tritonq_workers.triton.pool import Unavailable
from tritonq_workers.triton.replica import Replica
from tritonq_workers.triton.transport import CANCEL_GRACE_SECONDS, InferRequest

_CHECK_SECONDS = 0.25
_HOLD_SLOT_SECONDS = 0.025
"""A task that waits this long for one call gives up its worker slot."""


class ShuttingDown(Exception):
    """The worker is shutting down."""


class CallResult(NamedTuple):
    call: Call
    failure: Failure | None


class _Sent(NamedTuple):
    claim: Claim
    """The permits under which a call was sent."""
    store_answers: bool


def start_call(context: CallContext, replica: Replica, chunk: Chunk, timeout: float) -> Call:
    options = chunk.job.record.request
    if '"parameters":' in options and (own := InferenceOptions.decode(options).parameters):
        request = context.request._replace(parameters={**own, **context.request.parameters})
        context = context._replace(request=request)
    if context.start_wrapped and chunk.job.record.id:  # A probe has no job, and goes straight to Triton.
        return context.start_wrapped(context, replica, chunk, timeout)
    kind: type[Call] = DecoupledCall if context.spec.decoupled else UnaryCall
    if chunk.kind is ChunkKind.SEQUENCE:
        kind = SequenceCall
    return kind(context, replica, chunk, timeout)


class InFlightCalls:
    def __init__(
        self, runtime: Runtime, context: CallContext, claim: Claim, state: LeaseState, buffer: ResultBuffer
    ) -> None:
        self.calls: dict[Call, _Sent] = {}
        self.claim = claim
        """A slice replaces it when it takes more rows."""
        self.counts: Counter[str] = Counter()
        self.load = runtime.load_of(claim.model, context.spec)
        self.health = runtime.health
        self._runtime, self._context, self._state, self._buffer = runtime, context, state, buffer
        self._spec, self._clock, self._pool = context.spec, context.clock, context.pool
        self._has_slot = True
        self._rows = self._requests = 0
        self._refreshed_at, self._checked_at = 0.0, context.clock()
        self.bursts_answered = 0

    def __len__(self) -> int:
        """The number of requests, of which a burst has several."""
        return self._requests

    def has_room_for(self, chunk: Chunk) -> bool:
        """Whether the permits allow it. A claim that expected small calls may meet full batches."""
        claim = self.claim
        if claim.is_slice and self._rows and (self._rows + chunk.size) * chunk.job.row_bytes > SLICE_BYTES:
            return False
        if claim.cost < 1 and self._rows >= claim.calls * claim.cost * self._spec.max_batch_size:
            return False
        return self._requests + chunk.batches <= claim.calls

    @property
    def is_wrapped(self) -> bool:
        """Whether the model has padding or a processor."""
        return self._context.start_wrapped is not None

    @property
    def suits_long_slices(self) -> bool:
        """Whether a call is slow enough to free the worker slot, and quicker than `SEND_FOR_SECONDS`."""
        latency = self.load.lowest_latency
        return bool(self._runtime.free_slot) and _HOLD_SLOT_SECONDS < latency < SEND_FOR_SECONDS

    @property
    def replicas(self) -> list[Replica]:
        """The replicas that call the model ready."""
        return self._pool.serving(self._spec.name, self._spec.version)

    @property
    def working_replicas(self) -> list[Replica]:
        return self.health.working(self._spec, self._pool)

    def pick_replica(self) -> Replica | None:
        return self.health.pick(self._spec, self._pool)

    def send(
        self,
        chunk: Chunk,
        replica: Replica,
        timeout: float,
        *,
        store_answers: bool = True,
        like: InferRequest | None = None,
    ) -> None:
        """Starts a call. `like` has the outputs and parameters, if they are not the task's own."""
        self._raise_if_stopped()
        context = self._context if like is None else self._context._replace(request=like, sharing=None)
        self.calls[start_call(context, replica, chunk, timeout)] = _Sent(self.claim, store_answers)
        self._rows, self._requests = self._rows + chunk.size, self._requests + chunk.batches
        for segment in chunk.segments:
            segment.job.sent = True

    def wait_next(self, until: float = math.inf, *, trust_errors: bool = False) -> CallResult | None:
        """Waits for a call to end, and commits answers meanwhile. Returns None if `until` comes first.

        With `trust_errors`, an error from the model is returned without a check on the replica.
        """
        while True:
            self._raise_if_stopped()
            self._check_calls()
            event = self._next_event(until)
            failure = self._record(event)
            if isinstance(event, Call):
                if failure and not (trust_errors and failure.cause in (Cause.FAULT, Cause.INVALID)):
                    failure = self._diagnose(event, failure)
                return CallResult(event, failure)
            if self._clock() >= until:
                return None

    def free_slot(self) -> None:
        if self._has_slot and self._runtime.free_slot:
            self._runtime.free_slot()
        self._has_slot = False

    def abort(self) -> None:
        """Takes the answers that are about to come, and cancels whatever is still in flight."""
        until = max((call.sent_at for call in self.calls), default=0) + CANCEL_GRACE_SECONDS
        with contextlib.suppress(queue.Empty):
            while self.calls:
                self._record(self._state.inbox.get(timeout=max(0, until - self._clock())))
        for call in self.calls:
            call.cancel()
        while self.calls:
            self.calls.popitem()[0].join()
        self._rows = self._requests = 0

    def _raise_if_stopped(self) -> None:
        if self._state.renewal_error:
            raise self._state.renewal_error
        if self._runtime.is_shutting_down():
            raise ShuttingDown

    def _check_calls(self) -> None:
        """Cancels the calls that are overdue or no longer wanted, a few times a second."""
        if (now := self._clock()) - self._checked_at < _CHECK_SECONDS / 2:
            return
        self._checked_at = now
        for call in self.calls:
            call.check_timeout()
            if not call.chunk.still_wanted() and now - call.sent_at > CANCEL_GRACE_SECONDS:
                call.cancel()

    def _next_event(self, until: float) -> Any:
        """Returns the next item of the inbox, or None when it is time to check on the calls."""
        inbox = self._state.inbox
        if self._buffer.overdue:
            self._buffer.commit()
        if not inbox.empty():
            return inbox.get()
        if (due := self._buffer.seconds_until_due()) == 0:
            self._buffer.commit()
        seconds = min(due or _CHECK_SECONDS, until - self._clock(), self._hold_slot())
        with contextlib.suppress(queue.Empty):
            return inbox.get(timeout=max(0, seconds))
        return None

    def _hold_slot(self) -> float:
        """Returns for how much longer the task keeps its worker slot, and frees the slot when that is due."""
        if self._has_slot and self.calls:
            if (left := next(iter(self.calls)).sent_at + _HOLD_SLOT_SECONDS - self._clock()) > 0:
                return left
            self.free_slot()
        return math.inf

    def _record(self, event: Call | DecoupledResponse | None) -> Failure | None:
        """Buffers the output that an event brings. Returns the failure, if it is a call that failed."""
        if isinstance(event, DecoupledResponse) and self.calls[event.call].store_answers:
            if not event.call.responses_stored:
                self.load.note_answer(self.claim, self._clock() - event.call.sent_at)
            self._buffer.add_response(event)
        elif isinstance(event, Call):
            (claim, store_answers), outcome = self.calls.pop(event), event.outcome()
            rows, requests = event.chunk.size, event.chunk.batches
            self._rows, self._requests = self._rows - rows, self._requests - requests
            if isinstance(outcome, Failure):
                if requests > 1 and event.chunk.still_wanted():
                    self.load.burst_failed_at = self._clock()
                return outcome
            self.health.note_answer(event)
            if store_answers:
                self.health.good_rows.remember(event)
                self._buffer.add(event, outcome)
                self.bursts_answered += requests > 1
                self.counts["chunks"] += requests
                self.counts["shared_memory_chunks"] += requests * event.used_shared_memory
                self.counts["chunk_rows"] += rows
                if not self._spec.decoupled:
                    self.load.note_answer(claim, event.heard_at - event.sent_at, requests)
        return None

    def _diagnose(self, call: Call, failure: Failure) -> Failure:
        """Corrects a failure's cause by checking the replica, so that no row is blamed for an outage."""
        spec, replica, cause = self._spec, call.replica, failure.cause
        if cause in (Cause.BUSY, Cause.MALFORMED) or not call.chunk.still_wanted():
            return failure
        # With no good row to probe the replica with, the error's text is all there is to go by.
        if cause is Cause.MODEL_DEAD or (failure.breaks_gpu and not self.health.good_rows.find(spec)):
            self.health.report_broken(spec, replica, failure.message)
            return replace(failure, cause=Cause.MODEL_DEAD)
        if self._refreshed_at < call.heard_at:
            self._refreshed_at = self._clock()
            self._pool.refresh(spec.name)
        if replica not in self.replicas:
            return failure if cause is Cause.CUT_OFF else replace(failure, cause=Cause.OUTAGE)
        if cause is Cause.OUTAGE or (cause in (Cause.INVALID, Cause.MISSING) and self._config_changed()):
            return replace(failure, cause=Cause.BUSY)
        if cause is Cause.CUT_OFF and failure.from_proxy:  # A 502 may mean that the call never left it.
            return replace(failure, cause=Cause.DECLINED)
        # The replica is fine, so the network failed, or a load balancer sent the call to another server.
        return replace(failure, cause=Cause.FAULT) if cause in (Cause.CUT_OFF, Cause.MISSING) else failure

    def _config_changed(self) -> bool:
        try:
            return self._pool.describe(self._spec.name, self._spec.version, max_age=0).spec != self._spec
        except Unavailable:
            return True
