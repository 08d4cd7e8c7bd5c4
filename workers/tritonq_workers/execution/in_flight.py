"""A task's calls in flight: sends chunks, hands their answers to the ledger, and explains their failures."""

from __future__ import annotations

import contextlib
import queue
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tritonq.store.leases import LeaseLost
from tritonq_workers.background.heartbeat import Holding
from tritonq_workers.execution.calls import YOUNG_SECONDS, Call, LoneCall, Route, UnaryCall
from tritonq_workers.execution.result_buffer import Ledger
from tritonq_workers.execution.streams import DecoupledCall, Response, SequenceCall, UnarySequenceCall
from tritonq_workers.planning.chunks import Chunk, Kind
from tritonq_workers.triton.failures import Cause, Failure
from tritonq_workers.triton.pool import ReplicaPool, Unavailable
from tritonq_workers.triton.replica import Replica

_LOOK_SECONDS = 0.25


class Leaving(Exception):
    """The worker is shutting down."""


class Landing(NamedTuple):
    call: Call
    failure: Failure | None


class Flight:
    def __init__(self, route: Route, fleet: ReplicaPool, holding: Holding, ledger: Ledger) -> None:
        self.calls: dict[Call, bool] = {}
        """Each call in flight, and whether its answers count."""
        self.counts: Counter[str] = Counter()
        self.seconds_in_triton = 0.0
        self._route, self._fleet, self._holding, self._ledger = route, fleet, holding, ledger
        self._surveyed_at = 0.0

    @property
    def has_replica(self) -> bool:
        spec = self._route.spec
        return any(not each.is_shunned(spec.name) for each in self._fleet.serving(spec.name, spec.version))

    def pick(self) -> Replica | None:
        return self._fleet.pick(self._route.spec.name, self._route.spec.version)

    def launch(
        self, chunk: Chunk, replica: Replica, timeout: float, *, keep: bool = True, lone: bool = False
    ) -> None:
        """`lone` says that the task has nothing else to do until this call lands."""
        self._check_in()
        kind: type[Call] = LoneCall if lone else UnaryCall
        if chunk.kind is Kind.SEQUENCE:
            kind = UnarySequenceCall if self._fleet.may_serve_decoupled(replica) else SequenceCall
        elif self._route.spec.decoupled:
            kind = DecoupledCall
        call = kind(self._route, replica, chunk, timeout)
        self.calls[call] = keep
        if isinstance(call, LoneCall):
            self._holding.after_beat = partial(self._cancel_if_unwanted, call)
            try:
                call.wait()
            finally:
                self._holding.after_beat = None  # As a cycle, it would keep the task's tensors for long.

    def land(self, until: float = float("inf")) -> Landing | None:
        """Waits for a call to end, and commits meanwhile. None if `until` comes first."""
        while True:
            self._check_in()
            event = self._next_event(until)
            if isinstance(event, Call):
                failure = self._take(event)
                return Landing(event, failure and self._explain(event, failure))
            if isinstance(event, Response):
                self._relay(event)
                continue
            for call in self.calls:
                call.check_silence()
                self._cancel_if_unwanted(call)
            if time.monotonic() >= until:
                return None

    def abort(self) -> None:
        """Takes the answers that are about to come, and cancels whatever is still in flight."""
        until = max((call.sent_at for call in self.calls), default=0) + YOUNG_SECONDS
        with contextlib.suppress(queue.Empty):
            while self.calls:
                event = self._route.inbox.get(timeout=max(0, until - time.monotonic()))
                if isinstance(event, Response):
                    self._relay(event)
                elif isinstance(event, Call):
                    self._take(event)
        for call in self.calls:
            call.cancel()
        while self.calls:
            self.calls.popitem()[0].join()

    def _cancel_if_unwanted(self, call: Call) -> None:
        unwanted = self._holding.lost or self._holding.leaving or not call.chunk.still_wanted()
        if unwanted and time.monotonic() - call.sent_at > YOUNG_SECONDS:
            call.cancel()

    def _check_in(self) -> None:
        if self._holding.lost:
            raise LeaseLost
        if self._holding.leaving:
            raise Leaving

    def _next_event(self, until: float) -> Any:
        """A call that ended, a response, or None when it is time to look around."""
        inbox = self._route.inbox
        if self._ledger.overdue:
            self._ledger.commit()
        if not inbox.empty():
            return inbox.get()
        if (due := self._ledger.seconds_until_due()) == 0:
            self._ledger.commit()
        with contextlib.suppress(queue.Empty):
            return inbox.get(timeout=max(0, min(due or _LOOK_SECONDS, until - time.monotonic())))
        return None

    def _take(self, call: Call) -> Failure | None:
        keep, outcome = self.calls.pop(call), call.outcome()
        if isinstance(outcome, Failure):
            return outcome
        if keep:
            self._ledger.add(call, outcome)
            self.counts["chunks"] += 1
            self.counts["chunk_rows"] += call.chunk.size
            self.seconds_in_triton += call.heard_at - call.sent_at
        return None

    def _relay(self, response: Response) -> None:
        if self.calls[response.call]:
            self._ledger.add_response(response)

    def _explain(self, call: Call, failure: Failure) -> Failure:
        """Asks the replica how it is, where the message alone might get a row blamed for nothing."""
        spec, replica, cause = self._route.spec, call.replica, failure.cause
        if cause in (Cause.BUSY, Cause.MALFORMED) or not call.chunk.still_wanted():
            return failure
        if cause is Cause.MODEL_DEAD:
            replica.shun(spec.name)
            return failure
        if self._surveyed_at < call.heard_at:
            self._surveyed_at = time.monotonic()
            self._fleet.survey()
        if not replica.serves(spec.name, spec.version):
            return failure if cause is Cause.CUT_OFF else replace(failure, cause=Cause.OUTAGE)
        if cause is Cause.OUTAGE:
            return replace(failure, cause=Cause.BUSY)
        if cause is Cause.CUT_OFF:  # The network failed, or a load balancer has found another server.
            return replace(failure, cause=Cause.FAULT)
        if cause in (Cause.INVALID, Cause.MISSING) and self._config_changed():
            return replace(failure, cause=Cause.BUSY)
        return replace(failure, cause=Cause.FAULT) if cause is Cause.MISSING else failure

    def _config_changed(self) -> bool:
        spec = self._route.spec
        try:
            return self._fleet.describe(spec.name, spec.version, max_age=0).spec != spec
        except Unavailable:
            return True
