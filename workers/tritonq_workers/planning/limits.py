"""How many calls a model gets at once, and how many rows a task gets.

docs/architecture.md explains these rules under "Permits".
"""

import math
from typing import NamedTuple

from tritonq.core.settings import MIB
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.settings import ModelSettings

SLICE_SECONDS = 0.25
SEND_FOR_SECONDS = 2 * SLICE_SECONDS
"""For how long a task starts calls."""
SLICE_BYTES = 32 * MIB
"""The most input that a slice is given at once, and that it has in flight."""
EXTENSION_BYTES = 16 * MIB
"""The most that a running slice adds at a time, so that its job's slices end together."""
_QUICK_ANSWER, _QUICK_FIRST_RESPONSE, _QUICK_SMALL_REQUEST = 0.08, 1.0, 1.0
_MOST_PER_INSTANCE, _MOST_PER_REPLICA = 64, 1024
_FEWEST_PROMPTS_PER_REPLICA, _MOST_SEQUENCES_PER_REPLICA = 32, 64
_LARGEST_STEP = 4


class Measurement(NamedTuple):
    """How a model has answered some recent calls. Latency is the time to a call's first response."""

    limit: int
    """The model's number of permits at that time."""
    crowded: bool
    """At least half of them were in use."""
    calls_in_flight: float
    latency: float
    lowest_latency: float
    """The latency under a light load."""


def permit_range(spec: ModelSpec, replicas: int, settings: ModelSettings) -> tuple[int, int]:
    """Returns the fewest and the most permits for a model. Slices of large jobs leave one of them free."""
    if settings.max_in_flight:
        return settings.max_in_flight, settings.max_in_flight
    if spec.sequence_slots:
        fixed = replicas * min(spec.sequence_slots, _MOST_SEQUENCES_PER_REPLICA)
        return fixed, fixed
    instances = replicas * spec.instances
    if spec.decoupled or (spec.one_row_requests and not spec.max_batch_size):
        fewest = replicas * _FEWEST_PROMPTS_PER_REPLICA
    elif spec.one_row_requests and spec.merges_requests:  # It takes a request for each row of a batch.
        fewest = instances * min(2 * spec.max_batch_size, _MOST_PER_INSTANCE)
    else:
        fewest = 2 * instances  # Each has a chunk to run and the next one waiting, however slow they are.
    return fewest + 1, max(replicas * _MOST_PER_REPLICA, instances * _MOST_PER_INSTANCE) + 1


def headroom_while_quick(seen: Measurement, spec: ModelSpec, replicas: int) -> float:
    """Returns the factor by which the permits can grow before a new job would wait noticeably."""
    if spec.decoupled:
        return _QUICK_FIRST_RESPONSE / seen.latency
    plenty = replicas * spec.instances * _MOST_PER_INSTANCE + 1
    return min(_QUICK_ANSWER / seen.latency, plenty / seen.limit)


def headroom_while_parallel(seen: Measurement, queue_seconds: float, request_timeout: float) -> float:
    """Returns the factor by which the permits can grow before calls would mostly wait for each other.

    `queue_seconds` is the part of the latency that Triton's statistics count as waiting.
    """
    unslowed = 2 * seen.lowest_latency / seen.latency
    return min(
        max(unslowed, unslowed**2),
        seen.latency / 4 / max(queue_seconds, 1e-9),
        request_timeout / 4 / seen.latency,
    )


def next_limit(seen: Measurement, headroom: float) -> int:
    """Returns the new number of permits. It grows only if they are needed, and stays near a good value."""
    if headroom < 2 / 3:
        return math.ceil(seen.limit * headroom)
    if headroom > 1 and seen.crowded:
        return max(seen.limit + 1, int(seen.limit * min(_LARGEST_STEP, headroom)))
    return seen.limit


def next_smallest_cost(
    cost: float, seen: Measurement, limit: int, max_batch_size: int, request_timeout: float
) -> float:
    """Returns the least part of a permit that a request takes, on a model with dynamic batching.

    A small request should take only its share of a batch. But Triton may be unable to join such requests,
    or the model may run them one by one. So no more are let in than the model is seen to answer in time.
    """
    in_time = min(max(_QUICK_SMALL_REQUEST, 4 * seen.lowest_latency), request_timeout / 4)
    safe = limit / (seen.calls_in_flight * in_time / seen.latency)
    cost *= limit / seen.limit  # As many requests as before would fit into the new `limit`.
    wanted = max(cost, safe) if seen.latency > in_time else min(cost, safe)
    return min(1, max(1 / max_batch_size, wanted))


def slice_rows(
    rows_per_second: float, row_bytes: float, chunk_rows: int, calls: int, most_bytes: int = SLICE_BYTES
) -> int:
    """Returns the rows for a job's next task: whole chunks for `SLICE_SECONDS`, or one for each call."""
    rows = max(rows_per_second * SLICE_SECONDS, chunk_rows * calls)
    return chunk_rows * max(1, int(min(rows, most_bytes / max(row_bytes, 1)) / chunk_rows))
