"""Which replicas are broken for a model, although Triton calls it ready. All workers share this."""

import contextlib
import math
import random

from tritonq.core.errors import QueueFull, StoreUnavailable
from tritonq.store import health
from tritonq.store.connection import Connection
from tritonq.store.health import ModelReplica
from tritonq_workers.execution.calls import Call
from tritonq_workers.execution.good_rows import GoodRows
from tritonq_workers.execution.slow_models import SlowModels
from tritonq_workers.planning.chunks import Clock
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.triton.pool import ReplicaPool
from tritonq_workers.triton.replica import Replica


class ReplicaHealth:
    """A broken replica gets work only if there is no other. Any answer from it clears the report."""

    def __init__(self, redis: Connection, clock: Clock) -> None:
        self.slow_models = SlowModels()
        self.good_rows = GoodRows(redis, clock, self.slow_models)
        self.broken: dict[ModelReplica, str] = {}
        self._redis = redis
        self._last_answered: dict[tuple[str, str, str], float] = {}
        """When the latest call that each replica has answered was sent."""

    def refresh(self) -> None:
        """Reads what all workers have reported, and shares the rows that they need for their probes."""
        self.broken, rows_wanted = health.read(self._redis, patience=0)
        for each in rows_wanted:
            self.good_rows.share(each)

    def is_broken(self, spec: ModelSpec, replica: Replica) -> bool:
        return _where(spec, replica) in self.broken

    def working(self, spec: ModelSpec, pool: ReplicaPool) -> list[Replica]:
        return [each for each in pool.serving(spec.name, spec.version) if not self.is_broken(spec, each)]

    def pick(self, spec: ModelSpec, pool: ReplicaPool) -> Replica | None:
        """Returns the least busy replica that works. If none works, returns one of the broken ones."""
        if self.broken and (working := self.working(spec, pool)):
            return min(working, key=lambda each: (each.in_flight, random.random()))
        return pool.pick(spec.name, spec.version)

    def has_answered_since(self, spec: ModelSpec, replica: Replica, since: float) -> bool:
        """Returns whether the replica has answered a call that this process sent after that time."""
        return self._last_answered.get(_where(spec, replica), -math.inf) > since

    def note_answer(self, call: Call) -> None:
        spec = call.context.spec
        self._last_answered[spec.name, spec.version, call.replica.address] = call.sent_at
        if self.broken and self.is_broken(spec, call.replica):
            self.report_working(spec, call.replica)

    def report_working(self, spec: ModelSpec, replica: Replica) -> None:
        self.broken.pop(_where(spec, replica), None)
        with contextlib.suppress(StoreUnavailable):
            health.report_working(self._redis, _where(spec, replica))

    def report_broken(self, spec: ModelSpec, replica: Replica, problem: str) -> None:
        self.good_rows.doubt(spec)
        with contextlib.suppress(StoreUnavailable, QueueFull):
            health.report_broken(self._redis, _where(spec, replica), problem)
        self.broken[_where(spec, replica)] = problem


def _where(spec: ModelSpec, replica: Replica) -> ModelReplica:
    return ModelReplica(spec.name, spec.version, replica.address)
