"""Reads from Triton's statistics how long a model's requests wait there."""

import math
import time
from typing import Any

from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.triton.failures import TritonError
from tritonq_workers.triton.pool import ReplicaPool
from tritonq_workers.triton.replica import Replica

_PATIENCE_SECONDS = 1.0


class QueueTime:
    def __init__(self, pool: ReplicaPool) -> None:
        self._pool = pool
        self._totals: dict[Replica, tuple[int, int]] = {}
        self.round_trip = 0.0
        """The seconds that the quickest reading of these replicas took."""

    def since_last_reading(self, spec: ModelSpec) -> float | None:
        """Returns the mean wait in seconds, or None if it is too early to say.

        Where Triton does not give its statistics, the wait is taken to be endless.
        """
        fields, asked_at = {"name": spec.name, "version": spec.version}, time.monotonic()
        asked = {
            replica: replica.transport.manage("ModelStatistics", fields, _PATIENCE_SECONDS)
            for replica in self._pool.serving(spec.name, spec.version)
        }
        try:
            totals = {replica: _totals(answer.result()) for replica, answer in asked.items()}
        except TritonError:
            return math.inf
        seconds = time.monotonic() - asked_at
        self.round_trip = min(self.round_trip, seconds) if totals.keys() == self._totals.keys() else seconds
        requests = nanoseconds = 0
        for replica in totals.keys() & self._totals.keys():
            requests += totals[replica][0] - self._totals[replica][0]
            nanoseconds += totals[replica][1] - self._totals[replica][1]
        self._totals = totals
        return max(0, nanoseconds) / requests / 1e9 if requests > 0 else None


def _totals(statistics: Any) -> tuple[int, int]:
    """Returns the number of requests answered, and the nanoseconds that they have waited in all."""
    requests = nanoseconds = 0
    for each in (model.inference_stats for model in statistics.model_stats):
        # An ensemble's requests wait in the queues of its steps, which its own `queue` leaves out.
        computing = each.compute_input.ns + each.compute_infer.ns + each.compute_output.ns
        requests += each.success.count
        nanoseconds += max(each.queue.ns, each.success.ns - computing)
    return requests, nanoseconds
