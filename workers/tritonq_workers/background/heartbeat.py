"""Renews the leases of this process's tasks, and tells each task which of its jobs have ended."""

from tritonq.core.errors import ScriptError, StoreUnavailable
from tritonq.store.leases import LeaseLost, Renewal, renew
from tritonq_workers.execution.runtime import LeaseState, Runtime

HEARTBEAT_SECONDS = 0.2
LIFELINE_SECONDS = 0.5
_FIRST_RENEWAL_SECONDS = 0.3
"""Most tasks are over by then, which saves marking their jobs as running."""
_JOBS_PER_SCRIPT = 256


def renew_leases(runtime: Runtime) -> None:
    batch: list[LeaseState] = []
    jobs = 0
    for state in list(runtime.leases):
        if runtime.clock() - state.claimed_at >= _FIRST_RENEWAL_SECONDS:
            batch.append(state)
            jobs += len(state.jobs)
        if jobs >= _JOBS_PER_SCRIPT:
            _renew(runtime, batch)
            batch, jobs = [], 0
    if batch:
        _renew(runtime, batch)


def _renew(runtime: Runtime, states: list[LeaseState]) -> None:
    try:
        replies = renew(runtime.redis, [_renewal(state) for state in states])
    except StoreUnavailable:
        return  # The next beat tries again.
    except ScriptError as error:
        if len(states) == 1:
            states[0].stop(error)
        else:  # Only the task that causes the error is to be stopped.
            for state in states:
                _renew(runtime, [state])
        return
    for state, ended in zip(states, replies, strict=True):
        if ended is None:
            state.stop(LeaseLost())
        elif ended:
            for job in state.jobs:
                if job.record.id in ended:
                    job.ended = True
            state.inbox.put(None)


def _renewal(state: LeaseState) -> Renewal:
    renewal = state.lease.renewal(state.last_calls)
    for job in state.jobs:
        if not job.ended:
            (renewal.sent if job.sent else renewal.unsent)[job.record.id] = job.record.run
    return renewal
