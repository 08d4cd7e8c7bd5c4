"""Decides how many batches a task sends together. docs/architecture.md has the reasons under "Bursts"."""

from tritonq_workers.execution.context import TaskContext

_BURST_SECONDS, _LARGEST_BURST, _BURSTS_PER_INSTANCE = 0.04, 32, 4
_NO_BURSTS_SECONDS = 60.0


def burst_size(context: TaskContext) -> int:
    claim, in_flight, planner = context.claim, context.in_flight, context.planner
    if (
        not (claim.is_slice and planner.spec.has_even_batches)
        or planner.chunk_rows == 1
        or in_flight.is_wrapped
    ):
        return 1
    in_trouble = claim.attempts or claim.waiting_for
    if in_trouble or context.clock() - in_flight.load.burst_failed_at < _NO_BURSTS_SECONDS:
        return 1
    instances = max(1, len(in_flight.replicas)) * planner.spec.instances
    return largest_burst(claim.calls, in_flight.load.latency, instances)


def largest_burst(calls: int, latency: float, instances: int) -> int:
    """Returns the most batches for a burst, if its task may have `calls` of them in flight.

    A burst holds its permits until its last answer. So it has no more batches than are answered in a moment,
    and each instance of the model has several bursts waiting.
    """
    share = min(_BURST_SECONDS / latency, 1 / (_BURSTS_PER_INSTANCE * instances))
    return max(1, min(int(calls * share), _LARGEST_BURST))
