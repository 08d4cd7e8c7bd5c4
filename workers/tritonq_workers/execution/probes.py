"""Checks a replica from within a task, by sending it a row that the model has answered before."""

from dataclasses import replace

from tritonq_workers.execution.context import TaskContext
from tritonq_workers.execution.in_flight import CallResult
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.failures import Cause, Failure
from tritonq_workers.triton.replica import Replica

MAY_BE_BROKEN = (Cause.FAULT, Cause.TOO_LARGE)
"""The errors that a bad row and a broken replica have in common."""
_TRIES = 3
_HANG_TIMEOUTS, _SHORTEST_HANG_WAIT = 4, 30.0


def hang_wait(settings: ModelSettings) -> float:
    """Returns for how many seconds one call waits for a model that hangs."""
    return max(_SHORTEST_HANG_WAIT, _HANG_TIMEOUTS * settings.request_timeout)


def probe(context: TaskContext, replica: Replica, timeout: float | None = None) -> CallResult | None:
    """Returns how the replica took a good row, or None if no row is known. No call may be in flight.

    A replica that keeps failing the row is reported as broken, and the failure's cause is `MODEL_DEAD`.
    """
    spec, in_flight, health = context.planner.spec, context.in_flight, context.in_flight.health
    if (row := health.good_rows.find(spec)) is None:
        health.good_rows.ask_others(spec)
        return None
    timeout = timeout or context.planner.settings.request_timeout
    for _ in range(_TRIES):
        if replica not in in_flight.replicas:
            return None
        in_flight.send(
            row.chunk(context.clock), replica, timeout, store_answers=False, like=row.request(spec)
        )
        result = in_flight.wait_next()
        assert result is not None
        call, failure = result
        if failure and failure.cause in (Cause.INVALID, Cause.MALFORMED):
            health.good_rows.forget(spec)  # The model has changed, so the row proves nothing.
            return None
        if not (failure and failure.cause in MAY_BE_BROKEN):
            return result
    assert failure is not None
    health.report_broken(spec, replica, failure.message)
    return CallResult(call, replace(failure, cause=Cause.MODEL_DEAD))


def found_broken(result: CallResult | None) -> bool:
    return bool(result and result.failure and result.failure.cause is Cause.MODEL_DEAD)


def as_crash(failure: Failure, replica: Replica) -> Failure:
    """Restates an error from a replica that has turned out to be broken. The call may have broken it."""
    return replace(
        failure, cause=Cause.MODEL_DEAD, message=f"{replica.address} fails every request: {failure.message}"
    )
