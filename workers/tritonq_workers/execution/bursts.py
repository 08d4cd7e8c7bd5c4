"""Decides how many batches a task sends together. docs/architecture.md has the reasons under "Bursts"."""

from tritonq_workers.execution.context import TaskContext
from tritonq_workers.planning.spec import ModelSpec

_BURST_SECONDS, _LARGEST_BURST, _BURSTS_PER_INSTANCE = 0.04, 16, 4
_NO_BURSTS_SECONDS = 60.0


def burst_size(context: TaskContext) -> int:
    claim, in_flight, planner = context.in_flight.claim, context.in_flight, context.planner
    if not claim.is_slice or planner.chunk_rows == 1 or in_flight.is_wrapped or not _is_even(planner.spec):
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


def _is_even(spec: ModelSpec) -> bool:
    """Returns whether equal batches have inputs of the same size, and outputs of the same shape."""
    has_text = any(each.datatype == "BYTES" for each in spec.inputs.values())
    return spec.takes_batches and not (has_text or any(-1 in each.dims for each in spec.outputs.values()))
