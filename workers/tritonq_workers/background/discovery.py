"""Surveys Triton, and keeps the catalogue in Redis up to date."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from tritonq.store import catalog
from tritonq.store.connection import Connection
from tritonq_workers.planning.pacing import permit_range
from tritonq_workers.planning.spec import ModelSpec, TensorSpec
from tritonq_workers.settings import WorkerSettings
from tritonq_workers.triton.pool import ReplicaPool, ReplicaPools, Unavailable

SURVEY_SECONDS = 1.0
_CONFIG_SECONDS = 5.0
Json = dict[str, Any]


class Publisher:
    def __init__(self, settings: WorkerSettings, redis: Connection, fleets: ReplicaPools) -> None:
        self._settings, self._redis, self._fleets = settings, redis, fleets
        self._told: dict[str, Json] = {}
        self._told_all_at = 0.0
        self._inherited: list[str] = []
        """What the catalogue held at our start. Some of it may have gone while no worker ran."""

    def publish(self) -> None:
        if not self._told_all_at:
            self._inherited = list(catalog.entries(self._redis))
        for fleet in self._fleets.all:
            fleet.survey()
        entries, about = {}, {}
        models = self._models()
        for model in models | set(self._settings.models):
            entries[model] = {"queue": self._settings.of_model(model).queue}
            with contextlib.suppress(Unavailable):
                if model in models:
                    limits, about[model] = self._describe(model, self._fleets.of(model))
                    entries[model] |= limits

        # A model leaves the catalogue only on the word of every replica.
        replicas = [replica for fleet in self._fleets.all for replica in fleet.replicas]
        all_up = bool(replicas) and not any(replica.problem for replica in replicas)
        gone = [model for model in (*self._told, *self._inherited) if model not in entries] if all_up else []
        told_all = time.monotonic() - self._told_all_at > _CONFIG_SECONDS
        catalog.publish(
            self._redis,
            entries,
            about={model: each for model, each in about.items() if told_all or each != self._told.get(model)},
            gone=gone,
            replicas={
                replica.address: {
                    "up": replica.problem is None,
                    "problem": replica.problem,
                    "models": {name: sorted(versions, key=int) for name, versions in replica.ready.items()},
                }
                for replica in replicas
            },
        )
        self._told = {model: each for model, each in (self._told | about).items() if model not in gone}
        self._inherited = [] if all_up else self._inherited
        self._told_all_at = time.monotonic() if told_all else self._told_all_at

    def _models(self) -> set[str]:
        """Those that their own fleet lists, or listed when it last answered."""
        return {
            model
            for fleet in self._fleets.all
            for replica in fleet.replicas
            for model in (*replica.ready, *replica.not_ready)
            if self._fleets.of(model) is fleet
        }

    def _describe(self, model: str, fleet: ReplicaPool) -> tuple[Json, Json]:
        """The model's limits for the scripts, and its description for people."""
        if not (versions := fleet.versions(model)):
            last = self._told.get(model, {"config": {}, "metadata": {}})
            return {}, last | {"ready": False, "versions": []}
        described = fleet.describe(model, versions[-1], max_age=_CONFIG_SECONDS)
        spec, settings = described.spec, self._settings.of_model(model)
        replicas = sum(1 for replica in fleet.replicas if not replica.problem and model in replica.ready)
        fewest, most = permit_range(spec, max(1, replicas), settings)
        batch = min(spec.max_batch_size, settings.batch_size or spec.max_batch_size)
        batch = batch or self._settings.declared_batch_size(model) or False
        limits = {
            "fewest": fewest,
            "most": most,
            "max_batch_size": spec.max_batch_size,
            "chunk_rows": False if spec.sequence_slots else 1 if spec.decoupled else batch,
        }
        metadata = {
            "name": model,
            "versions": versions,
            "platform": described.config.get("platform") or described.config.get("backend", ""),
            "inputs": [_tensor(each, spec) for each in spec.inputs.values()],
            "outputs": [_tensor(each, spec) for each in spec.outputs.values()],
        }
        return limits, {"ready": True, "versions": versions, "config": described.config, "metadata": metadata}


def _tensor(tensor: TensorSpec, spec: ModelSpec) -> Json:
    shape = [-1, *tensor.dims] if spec.max_batch_size else list(tensor.dims)
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": shape}
