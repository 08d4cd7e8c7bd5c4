"""Keeps the catalog in Redis up to date with Triton's models.

For each pool of replicas, one elected process lists the models and writes what has changed. Tasks do not
depend on it to find their model: they ask Triton by name.
"""

import contextlib
import hashlib
import math
import secrets
import time
from dataclasses import replace
from functools import cache
from typing import Any

from msgspec import structs

from tritonq.core.options import drop_none
from tritonq.core.status import ModelInfo
from tritonq.core.tenants import settings_of
from tritonq.store import catalog
from tritonq.store.catalog import Candidate, CatalogEntry, Leadership, ReplicaInfo
from tritonq_workers.background.loop import Loop
from tritonq_workers.execution.runtime import Runtime
from tritonq_workers.execution.wrapped_calls import wrapping_of
from tritonq_workers.planning.limits import permit_range
from tritonq_workers.planning.spec import ModelSpec, TensorSpec
from tritonq_workers.planning.validation import JobRejected
from tritonq_workers.settings import ModelSettings, WorkerSettings
from tritonq_workers.triton.pool import SPEC_SECONDS, ReplicaPool, Unavailable
from tritonq_workers.triton.question import PROMPT_SECONDS
from tritonq_workers.triton.replica import Replica

_STEP_SECONDS = 1.0
_COMPARE_SECONDS = 30.0
_IN_USE_SECONDS = 5.0
"""For this long after a model's last task, its metadata is kept fresh, so the next task need not wait."""
_IDLE_CONFIG_SECONDS, _IDLE_CONFIGS_PER_STEP = 5.0, 2


def discovery_loops(runtime: Runtime, started_at: float) -> list[Loop]:
    """Returns two loops for each pool, so that neither Redis nor another pool delays its health checks.

    One more publishes the tenants' weights, if there are any.
    """
    checks = [Loop("replicas", pool.check, _STEP_SECONDS) for pool in runtime.pools.all]
    discoveries = [Discovery(runtime, pool, started_at) for pool in runtime.pools.all]
    loops = checks + [Loop("discovery", each.step, _STEP_SECONDS) for each in discoveries]
    if tables := runtime.settings.tenants:
        weights = {tenant: settings_of(tenant, tables).weight for tenant in tables}
        loops.append(Loop("weights", lambda: catalog.set_weights(runtime.redis, weights), _STEP_SECONDS))
    return loops


class Discovery:
    def __init__(self, runtime: Runtime, pool: ReplicaPool, started_at: float) -> None:
        """`started_at` is when the worker read its settings, which a prefork child has from its parent."""
        self._settings, self._redis, self._pools = runtime.settings, runtime.redis, runtime.pools
        self._runtime, self._triton_name = runtime, runtime.settings.triton_name
        self._pool, self._started_at = pool, started_at
        self._same_model = cache(self._find_same_model)
        self._id, self._digest = secrets.token_hex(8), _digest(runtime.settings)
        self._stood_at = self._compared_at = -math.inf
        self._catalog_size = 0
        self._stored_entries: dict[str, CatalogEntry] = {}
        self._stored_infos: dict[str, ModelInfo] = {}
        self._entries: dict[str, CatalogEntry] = {}
        self._infos: dict[str, ModelInfo] = {}
        self._asked_at: dict[str, float] = {}
        self._described_as: dict[str, object] = {}
        """The versions and the number of replicas that each model had when it was last described."""
        self._known: set[str] = set()
        """Models that were in the catalog when this process took over, or that it has seen since."""

    def step(self) -> None:
        now, pool = time.monotonic(), self._pool
        used = pool.names_asked(since=self._stood_at - _IN_USE_SECONDS)
        age_ms = round(1000 * (now - self._started_at))
        self._stood_at = now
        candidate = Candidate(self._id, pool.name, len(pool.up), self._digest, age_ms, used)
        if not (leadership := catalog.elect(self._redis, candidate)):
            return
        if leadership.is_new:
            pool.check()  # Its lead may rest on a replica that has just gone down for everyone.
        self._read_catalog(leadership)
        if answered := pool.list_loaded():
            self._describe_due({*used, *leadership.used})
            # The index comes last, since Triton answers no other question until it has listed its storage.
            for question in [replica.inventory.ask_for_index() for replica in pool.up]:
                question.wait(PROMPT_SECONDS)
        self._publish(may_move=leadership.has_newest_settings, answered=answered)

    def _is_ours(self, name: str) -> bool:
        return self._pools.of(name) is self._pool

    def _names_for(self, triton_names: set[str]) -> set[str]:
        """Returns the names by which jobs reach these models of the pool."""
        names = {*triton_names, *self._settings.models}
        return {name for name in names if self._is_ours(name) and self._triton_name(name) in triton_names}

    def _find_same_model(self, name: str) -> list[str]:
        """Returns all the names for this one's Triton model, with Triton's own first."""
        in_triton = self._triton_name(name)
        return sorted(self._names_for({in_triton}), key=lambda each: (each != in_triton, each))

    def _versions(self, name: str) -> list[str]:
        return self._pool.versions(self._triton_name(name))

    def _read_catalog(self, leadership: Leadership) -> None:
        """Reads what is stored if it may differ from what this process wrote, as after a loss of data."""
        overdue = time.monotonic() - self._compared_at > _COMPARE_SECONDS
        if leadership.is_new or overdue or leadership.catalog_size != self._catalog_size:
            self._stored_entries = catalog.entries(self._redis)
            self._stored_infos = {info.name: info for info in catalog.models(self._redis)}
            self._compared_at = time.monotonic()
        if leadership.is_new:
            self._described_as.clear()
            if leadership.has_newest_settings:
                # A model that the settings name may be served by the Triton on another host.
                elsewhere = self._settings.models if self._pool.is_local else ()
                self._known |= set(filter(self._is_ours, self._stored_entries)).difference(elsewhere)

    def _describe_due(self, used: set[str]) -> None:
        """Describes the models that are in use or have changed, and a few idle ones in turn."""
        pool, now = self._pool, time.monotonic()
        known = set(filter(self._is_ours, {*pool.listed(), *self._settings.models}))
        idle = [name for name in known if now - self._asked_at.setdefault(name, now) > _IDLE_CONFIG_SECONDS]
        idle.sort(key=self._asked_at.__getitem__)
        wanted = {*self._names_for(used), *idle[:_IDLE_CONFIGS_PER_STEP]}
        pool.ask_about(set(map(self._triton_name, wanted)), SPEC_SECONDS)
        self._asked_at = {name: now if name in wanted else self._asked_at[name] for name in known}
        for name in self._names_for(pool.listed()):
            versions = self._versions(name)
            replicas = sum(self._triton_name(name) in replica.ready for replica in pool.up)
            if versions and (name in wanted or self._described_as.get(name) != (versions, replicas)):
                with contextlib.suppress(Unavailable):
                    self._describe(name, versions, replicas)
            if time.monotonic() - now > _STEP_SECONDS:  # The rest waits, so that the leadership is renewed.
                return

    def _describe(self, name: str, versions: list[str], replicas: int) -> None:
        spec, config, _ = self._pool.describe(self._triton_name(name), versions[-1])
        try:
            spec, ready = wrapping_of(self._runtime, name, spec, self._settings.of_model(name)).view, True
        except JobRejected:  # Its jobs fail with the reason, and `tritonq doctor` gives it.
            spec, ready = replace(spec, alias=name), False
        metadata = {
            "name": name,
            "versions": versions,
            "platform": config.get("platform") or config.get("backend", ""),
            "inputs": [_tensor_metadata(each, spec) for each in spec.inputs.values()],
            "outputs": [_tensor_metadata(each, spec) for each in spec.outputs.values()],
        }
        self._entries[name] = _entry_with_limits(spec, replicas, self._settings, self._same_model(name))
        self._infos[name] = ModelInfo(
            name=name, ready=ready, versions=versions, config=_config_of(spec, config), metadata=metadata
        )
        self._described_as[name] = (versions, replicas)

    def _publish(self, *, may_move: bool, answered: bool) -> None:
        """No model counts as unloaded or gone unless every replica that is up has `answered`."""
        pool, configured = self._pool, set(filter(self._is_ours, self._settings.models))
        listed = self._names_for(pool.listed())
        self._known |= listed
        answered = answered and pool.ask_about(
            map(self._triton_name, self._known - listed), _IDLE_CONFIG_SECONDS
        )
        gone = [name for name in self._known - listed - configured if answered and pool.lacks(name)]
        self._known.difference_update(gone)
        entries = {name: self._changed_entry(name, may_move=may_move) for name in self._known | configured}
        described = [name for name in self._known if name in listed or name in self._stored_infos]
        infos = {name: self._changed_info(name) for name in described if answered or self._versions(name)}
        self._write(drop_none(**entries), drop_none(**infos), gone)

    def _changed_entry(self, name: str, *, may_move: bool) -> CatalogEntry | None:
        entry = self._entries.get(name) or CatalogEntry(self._settings.of_model(name).queue)
        entry.permits_of = self._same_model(name)[0] if name in self._settings.models else name
        if (stored := self._stored_entries.get(name)) is None:
            return entry
        entry = entry if may_move else structs.replace(entry, queue=stored.queue)
        pairs = zip(structs.astuple(entry), structs.astuple(stored), strict=True)
        return entry if any(new is not None and new != old for new, old in pairs) else None

    def _changed_info(self, name: str) -> ModelInfo | None:
        stored = self._stored_infos.get(name)
        info = self._infos.get(name)
        if not self._versions(name):
            self._described_as.pop(name, None)
            unknown = ModelInfo(name=name, ready=False, versions=[], config={}, metadata={})
            info = replace(stored or info or unknown, ready=False, versions=[])
        elif name not in self._described_as:
            return None
        return None if info is stored or info == stored else info

    def _write(self, entries: dict[str, CatalogEntry], infos: dict[str, ModelInfo], gone: list[str]) -> None:
        reports = {replica.address: _report(replica) for replica in self._pool.replicas}
        changed = list(infos.values())
        self._catalog_size = catalog.publish(self._redis, self._digest, entries, changed, gone, reports)
        self._stored_entries |= entries
        self._stored_infos |= infos
        for kept in (
            self._entries,
            self._infos,
            self._stored_entries,
            self._stored_infos,
            self._described_as,
        ):
            for name in gone:
                kept.pop(name, None)


def _entry_with_limits(
    spec: ModelSpec, replicas: int, worker_settings: WorkerSettings, names: list[str]
) -> CatalogEntry:
    """`names` are all those for the Triton model. The lowest `max_in_flight` among them holds for each."""
    settings = worker_settings.of_model(spec.shown_name)
    entry = CatalogEntry(settings.queue)
    strictest = min(map(worker_settings.of_model, names), key=lambda each: each.max_in_flight or math.inf)
    entry.min_permits, entry.max_permits = permit_range(spec.wrapped or spec, max(1, replicas), strictest)
    entry.max_batch_size = spec.max_batch_size
    batch = min(spec.max_batch_size, settings.batch_size or spec.max_batch_size)
    batch = batch or worker_settings.declared_batch_size(spec.shown_name) or False
    entry.chunk_rows = (
        False if spec.sequence_slots else 1 if spec.decoupled or spec.one_row_requests else batch
    )
    return entry


def _digest(settings: WorkerSettings) -> str:
    """Returns a digest of the settings for models. The headers' values are masked in it."""
    fields = set(ModelSettings.model_fields)
    tables = {name: settings.of_model(name).model_dump(include=fields) for name in ("", *settings.models)}
    return hashlib.sha256(repr(tables).encode()).hexdigest()[:16]


def _report(replica: Replica) -> ReplicaInfo:
    versions = {name: sorted(ready, key=int) for name, ready in replica.ready.items()}
    return ReplicaInfo(not replica.problem, replica.problem, versions)


def _config_of(spec: ModelSpec, config: dict[str, Any]) -> dict[str, Any]:
    """Returns Triton's configuration, with the name and the tensors that jobs see."""
    if spec.wrapped is None:
        return config
    seen = {"name": spec.shown_name, "max_batch_size": spec.max_batch_size}
    for kind, tensors in (("input", spec.inputs), ("output", spec.outputs)):
        if tensors is not getattr(spec.wrapped, f"{kind}s"):
            seen[kind] = [each.as_config() for each in tensors.values()]
    parameters = config.get("parameters", {}) | {catalog.TRITON_MODEL: {"string_value": spec.name}}
    return config | seen | {"parameters": parameters}


def _tensor_metadata(tensor: TensorSpec, spec: ModelSpec) -> dict[str, Any]:
    shape = [-1, *tensor.dims] if spec.max_batch_size else list(tensor.dims)
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": shape}
