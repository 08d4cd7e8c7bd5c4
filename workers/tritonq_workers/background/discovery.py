"""Asks Triton for its models, and keeps the catalog in Redis up to date."""

import contextlib
import time
from dataclasses import replace
from typing import Any

from tritonq.core.status import ModelInfo
from tritonq.store import catalog
from tritonq.store.catalog import CatalogEntry, ReplicaInfo
from tritonq_workers.execution.runtime import Runtime
from tritonq_workers.planning.limits import permit_range
from tritonq_workers.planning.spec import ModelSpec, TensorSpec
from tritonq_workers.triton.pool import Unavailable
from tritonq_workers.triton.replica import Replica

DISCOVERY_SECONDS = 1.0
_CONFIG_SECONDS = 5.0


class Discovery:
    def __init__(self, runtime: Runtime) -> None:
        self._settings, self._redis, self._pools = runtime.settings, runtime.redis, runtime.pools
        self._published: dict[str, ModelInfo] = {}
        self._published_all_at = 0.0
        self._inherited: list[str] = []
        """The models in the catalog when this worker started. Some may have been removed since."""

    def publish(self) -> None:
        if not self._published_all_at:
            self._inherited = list(catalog.entries(self._redis))
        for pool in self._pools.all:
            pool.refresh()
        listed = {name for pool in self._pools.all for name in pool.listed() if self._pools.of(name) is pool}
        known = {*listed, *self._settings.models}
        entries = {name: CatalogEntry(self._settings.of_model(name).queue) for name in known}
        infos = {}
        for name in listed:
            with contextlib.suppress(Unavailable):
                infos[name] = self._describe(name, entries[name])

        # A model leaves the catalog only when every replica is up and none lists it.
        replicas = [replica for pool in self._pools.all for replica in pool.replicas]
        all_up = bool(replicas) and not any(replica.problem for replica in replicas)
        gone = [name for name in (*self._published, *self._inherited) if all_up and name not in entries]
        publish_all = time.monotonic() - self._published_all_at > _CONFIG_SECONDS
        changed = [info for name, info in infos.items() if publish_all or info != self._published.get(name)]
        reports = {replica.address: _report(replica) for replica in replicas}
        catalog.publish(self._redis, entries, changed, gone, reports)
        self._published = {name: info for name, info in (self._published | infos).items() if name not in gone}
        self._inherited = [] if all_up else self._inherited
        self._published_all_at = time.monotonic() if publish_all else self._published_all_at

    def _describe(self, name: str, entry: CatalogEntry) -> ModelInfo:
        """Returns the model's description, and fills in its limits in `entry` if it is ready."""
        pool, settings = self._pools.of(name), self._settings.of_model(name)
        if not (versions := pool.versions(name)):
            unknown = ModelInfo(name=name, ready=False, versions=[], config={}, metadata={})
            return replace(self._published.get(name, unknown), ready=False, versions=[])
        spec, config, _ = pool.describe(name, versions[-1], max_age=_CONFIG_SECONDS)
        replicas = sum(1 for replica in pool.replicas if not replica.problem and name in replica.ready)
        entry.min_permits, entry.max_permits = permit_range(spec, max(1, replicas), settings)
        entry.max_batch_size = spec.max_batch_size
        batch = min(spec.max_batch_size, settings.batch_size or spec.max_batch_size)
        batch = batch or self._settings.declared_batch_size(name) or False
        entry.chunk_rows = (
            False if spec.sequence_slots else 1 if spec.decoupled or spec.one_row_requests else batch
        )
        metadata = {
            "name": name,
            "versions": versions,
            "platform": config.get("platform") or config.get("backend", ""),
            "inputs": [_tensor_metadata(each, spec) for each in spec.inputs.values()],
            "outputs": [_tensor_metadata(each, spec) for each in spec.outputs.values()],
        }
        return ModelInfo(name=name, ready=True, versions=versions, config=config, metadata=metadata)


def _report(replica: Replica) -> ReplicaInfo:
    versions = {name: sorted(ready, key=int) for name, ready in replica.ready.items()}
    return ReplicaInfo(not replica.problem, replica.problem, versions)


def _tensor_metadata(tensor: TensorSpec, spec: ModelSpec) -> dict[str, Any]:
    shape = [-1, *tensor.dims] if spec.max_batch_size else list(tensor.dims)
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": shape}
