"""Renews the leases of this process's tasks, and tells each task which of its jobs have ended."""

from tritonq.core.errors import ScriptError, StoreUnavailable
from tritonq.store.leases import LeaseLost
from tritonq_workers.execution.runtime import Runtime

HEARTBEAT_SECONDS = 0.2
LIFELINE_SECONDS = 0.5


def renew_leases(runtime: Runtime) -> None:
    for state in list(runtime.leases):
        if runtime.clock() - state.claimed_at < HEARTBEAT_SECONDS / 2:
            continue
        jobs = {job.record.id: job for job in state.jobs if not job.ended}
        try:
            for job_id in state.lease.renew(state.permits, list(jobs), state.jobs[0].record.run):
                jobs[job_id].ended = True
        except (LeaseLost, ScriptError) as error:
            state.renewal_error = error
        except StoreUnavailable:
            pass  # The next beat tries again.
        state.inbox.put(None)
