"""How much to ask of a model at once, and how long to wait after a failure."""

from __future__ import annotations

import math
import random

from tritonq.core.settings import MIB
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.settings import ModelSettings

SLICE_SECONDS = 0.25
_SLICE_BYTES = 32 * MIB
_LATENCY_TARGET = 0.08
_MOST_AN_INSTANCE, _MOST_STREAMS_A_REPLICA, _MOST_SEQUENCES_A_REPLICA = 64, 32, 64


def permit_range(spec: ModelSpec, replicas: int, settings: ModelSettings) -> tuple[int, int]:
    """The fewest and the most chunks in flight for a model. One of them is kept for small jobs."""
    if settings.max_in_flight:
        return settings.max_in_flight, settings.max_in_flight
    if spec.sequence_slots:
        fixed = replicas * min(spec.sequence_slots, _MOST_SEQUENCES_A_REPLICA)
    elif spec.decoupled:
        fixed = replicas * _MOST_STREAMS_A_REPLICA + 1
    else:
        # Each instance has a chunk to run and the next one waiting, however slow they are.
        instances = replicas * spec.instances
        return 2 * instances + 1, _MOST_AN_INSTANCE * instances + 1
    return fixed, fixed


def next_limit(limit: int, latency: float, *, crowded: bool, turned_away: bool) -> int | None:
    """Steers the permits so that a chunk spends a fraction of a second in Triton. None keeps them."""
    if turned_away:
        return limit // 2
    if latency > 1.5 * _LATENCY_TARGET:
        return math.ceil(limit * _LATENCY_TARGET / latency)
    if crowded and latency < _LATENCY_TARGET:
        return max(limit + 1, int(limit * min(4, _LATENCY_TARGET / max(latency, 1e-6))))
    return None


def slice_rows(rows_per_second: float, row_bytes: float, chunk_rows: int, permits: int) -> int:
    """The rows for a job's next task: whole chunks for a fraction of a second, or one for each permit."""
    rows = max(rows_per_second * SLICE_SECONDS, chunk_rows * permits)
    return chunk_rows * max(1, int(min(rows, _SLICE_BYTES / max(row_bytes, 1)) / chunk_rows))


def backoff(strikes: int, base: float, cap: float, chance: random.Random | None = None) -> float:
    """Seconds before the try after `strikes` failures: doubling up to the cap, and then half to all of it."""
    return float(min(cap, base * 2 ** min(strikes - 1, 60)) * (chance or random).uniform(0.5, 1))
