"""Probes the broken replicas until they answer again, also while no job is waiting for them."""

import contextlib
import queue
from typing import Any

from tritonq.store.health import ModelReplica
from tritonq_workers.execution.calls import Call, CallContext
from tritonq_workers.execution.in_flight import start_call
from tritonq_workers.execution.probes import hang_wait
from tritonq_workers.execution.runtime import Runtime
from tritonq_workers.triton.failures import Cause, Failure
from tritonq_workers.triton.pool import Unavailable

RECOVERY_SECONDS = 1.0


class Recovery:
    """Has at most one call in flight for each broken replica, and never waits for it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._health = runtime, runtime.health
        self._calls: dict[Call, ModelReplica] = {}
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def step(self) -> None:
        self._health.refresh()
        while not self._inbox.empty():
            if isinstance(event := self._inbox.get(), Call):
                self._record(event, self._calls.pop(event))
        for call, where in self._calls.items():
            call.check_timeout()
            if problem := self._health.broken.get(where):  # The report must not expire while it hangs.
                self._health.report_broken(call.context.spec, call.replica, problem)
        for where in {*self._health.broken} - {*self._calls.values()}:
            with contextlib.suppress(Unavailable):
                self._send(where)

    def _send(self, where: ModelReplica) -> None:
        model, version, address = where
        pool = self._runtime.pools.of(model)
        pool.ask_about([model], RECOVERY_SECONDS, wait=0)
        for replica in [each for each in pool.serving(model, version) if each.address == address][:1]:
            spec, clock = pool.describe(model, version).spec, self._runtime.clock
            if row := self._health.good_rows.find(spec):
                settings = self._runtime.settings.of_model(model)
                context = CallContext(spec, pool, row.request(spec), self._inbox, clock)
                self._calls[start_call(context, replica, row.chunk(clock), hang_wait(settings))] = where

    def _record(self, call: Call, where: ModelReplica) -> None:
        spec, outcome = call.context.spec, call.outcome()
        if not isinstance(outcome, Failure):
            self._health.note_answer(call)
        elif outcome.cause in (Cause.INVALID, Cause.MALFORMED):
            self._health.good_rows.forget(spec)
        elif where in self._health.broken and not outcome.cause.is_transient:
            self._health.report_broken(spec, call.replica, outcome.message)
