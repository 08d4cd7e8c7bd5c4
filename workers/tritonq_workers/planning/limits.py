"""How many chunks a model gets at once, and how many rows a task gets."""

import math

from tritonq.core.settings import MIB
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.settings import ModelSettings

SLICE_SECONDS = 0.25
_SLICE_BYTES = 32 * MIB
_LATENCY_TARGET = 0.08
_MOST_PER_INSTANCE, _MOST_STREAMS_PER_REPLICA, _MOST_SEQUENCES_PER_REPLICA = 64, 32, 64


def permit_range(spec: ModelSpec, replicas: int, settings: ModelSettings) -> tuple[int, int]:
    """Returns the fewest and the most permits for a model. Slices of large jobs leave one of them free."""
    if settings.max_in_flight:
        return settings.max_in_flight, settings.max_in_flight
    if spec.sequence_slots:
        fixed = replicas * min(spec.sequence_slots, _MOST_SEQUENCES_PER_REPLICA)
    elif spec.decoupled or (spec.one_row_requests and not spec.max_batch_size):
        fixed = replicas * _MOST_STREAMS_PER_REPLICA + 1
    else:
        # Each instance has a chunk to run and the next one waiting, however slow they are.
        instances = replicas * spec.instances
        fewest = 2 * instances
        if spec.one_row_requests and spec.merges_requests:  # It takes a request for each row of a batch.
            fewest = max(fewest, replicas * min(2 * spec.max_batch_size, _MOST_PER_INSTANCE))
        return fewest + 1, _MOST_PER_INSTANCE * instances + 1
    return fixed, fixed


def next_limit(limit: int, latency: float, *, wants_more: bool, triton_busy: bool) -> int | None:
    """Returns the number of permits that brings a chunk's latency near the target, or None for no change."""
    if triton_busy:
        return limit // 2
    if latency > 1.5 * _LATENCY_TARGET:
        return math.ceil(limit * _LATENCY_TARGET / latency)
    if wants_more and latency < _LATENCY_TARGET:
        return max(limit + 1, int(limit * min(4, _LATENCY_TARGET / max(latency, 1e-6))))
    return None


def slice_rows(rows_per_second: float, row_bytes: float, chunk_rows: int, permits: int) -> int:
    """Returns the rows for a job's next task: whole chunks for `SLICE_SECONDS`, or one for each permit."""
    rows = max(rows_per_second * SLICE_SECONDS, chunk_rows * permits)
    return chunk_rows * max(1, int(min(rows, _SLICE_BYTES / max(row_bytes, 1)) / chunk_rows))
