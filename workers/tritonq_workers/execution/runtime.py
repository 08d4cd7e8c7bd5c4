"""What a process needs to run tasks. Each makes its own, since a gRPC channel does not survive a fork."""

import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tritonq.store.connection import Connection
from tritonq.store.leases import ClaimHints, Lease
from tritonq.store.lifeline import Lifeline
from tritonq.store.objects.storage import StorageDown
from tritonq.store.objects.store import ObjectStore
from tritonq.store.payloads import RedisPayloads
from tritonq_workers.execution.health import ReplicaHealth
from tritonq_workers.execution.load import ModelLoad
from tritonq_workers.execution.sharing import SharingByModel
from tritonq_workers.planning.chunks import ClaimedJob, Clock
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.processors.pool import Processors
from tritonq_workers.settings import WorkerSettings
from tritonq_workers.triton.pool import ReplicaPools


@dataclass(eq=False)
class LeaseState:
    """What a running task shares with the heartbeat thread, which renews its lease."""

    lease: Lease
    jobs: Sequence[ClaimedJob]
    claimed_at: float
    last_calls: int | None = None
    """How many calls are left, once it sends no more. It then gives its other permits back."""
    inbox: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    """Wakes the task with a call that has ended, a decoupled response, or None after a change here."""
    renewal_error: Exception | None = None
    """Set by the heartbeat for the task to raise, such as `LeaseLost`."""

    def stop(self, error: Exception) -> None:
        self.renewal_error = error
        self.inbox.put(None)


class Runtime:
    def __init__(
        self,
        settings: WorkerSettings,
        is_shutting_down: Callable[[], bool],
        clock: Clock = time.monotonic,
        processors: Processors | None = None,
    ) -> None:
        self.processors = processors or Processors(settings)
        self.settings, self.is_shutting_down, self.clock = settings, is_shutting_down, clock
        self.redis = Connection(settings)
        self.payloads, self.objects = RedisPayloads(self.redis), ObjectStore(self.redis, settings)
        self.sharing = SharingByModel(self.redis)
        self.pools = ReplicaPools(settings)
        self.health = ReplicaHealth(self.redis, clock)
        self.leases: set[LeaseState] = set()
        self.lifeline = Lifeline(self.redis)
        self.loads: dict[tuple[str, str], ModelLoad] = {}
        """By model and version."""
        self._last_loads: dict[str, ModelLoad] = {}
        self.free_slot: Callable[[], None] | None = None
        """Lets the worker start another task beside the calling one, if its pool can."""
        self.objects.on_slow = self._wait_for_payload_store

    def load_of(self, model: str, spec: ModelSpec) -> ModelLoad:
        """A new configuration is measured afresh."""
        if (load := self.loads.get((model, spec.version))) is None or load.spec != spec:
            load = self.loads[model, spec.version] = ModelLoad(spec)
        self._last_loads[model] = load
        return load

    def _wait_for_payload_store(self) -> None:
        if self.is_shutting_down():
            raise StorageDown("the worker stopped while it waited for the payload store")
        if self.free_slot:
            self.free_slot()

    def hints(self, model: str) -> ClaimHints | None:
        load = self._last_loads.get(model)
        return load.hints(shares_requests=model in self.sharing.allowed_models()) if load else None

    def new_lease(self, task_id: str) -> Lease:
        return Lease(self.redis, self.payloads, task_id, self.settings.lease_seconds, self.lifeline.name)
