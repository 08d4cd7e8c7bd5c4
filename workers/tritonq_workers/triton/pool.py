"""The replicas behind one set of connection settings: which is up, and which gets the next chunk."""

import random
import socket
import threading
import time
from typing import Any, NamedTuple

from tritonq.core.text import did_you_mean
from tritonq_workers.planning.spec import ModelSpec, step_models
from tritonq_workers.planning.validation import JobRejected
from tritonq_workers.settings import ModelSettings, WorkerSettings
from tritonq_workers.triton.credentials import tls_problem
from tritonq_workers.triton.failures import TritonError
from tritonq_workers.triton.grpc.transport import GrpcTransport
from tritonq_workers.triton.replica import Replica
from tritonq_workers.triton.transport import as_json

SPEC_SECONDS = 1.0
_MOST_NAMES_ASKED = 256
_CONNECTION_FIELDS = [
    name
    for name in ModelSettings.model_fields
    if name.startswith("triton_") and name not in ("triton_priority", "triton_queue_timeout")
]


class Unavailable(Exception):
    """No replica serves the model now, and one may later."""


class VersionMissing(Exception):
    """The model is served, but not in the version that a job needs."""


class Description(NamedTuple):
    spec: ModelSpec
    config: dict[str, Any]
    read_at: float


class ReplicaPool:
    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._by_url: dict[str, list[Replica]] = {}
        self._retired: list[Replica] = []
        self._described: dict[tuple[str, str], Description] = {}
        self._names_asked: dict[str, None] = {}
        self._refresh_lock = threading.Lock()
        self._refreshed_at = 0.0

    @property
    def replicas(self) -> list[Replica]:
        return [replica for replicas in self._by_url.values() for replica in replicas]

    def refresh(self) -> None:
        """Looks the addresses up and asks every replica what it serves. Concurrent callers share the work."""
        wanted_at = time.monotonic()
        with self._refresh_lock:
            if self._refreshed_at > wanted_at:
                return
            self._refreshed_at = time.monotonic()
            self._by_url = {url: self._replicas_at(url) for url in self._settings.triton_url}
            for finish in [replica.start_refresh(set(self._names_asked)) for replica in self.replicas]:
                finish()
            for replica in [replica for replica in self._retired if not replica.in_flight]:
                self._retired.remove(replica)
                replica.transport.close()

    def listed(self) -> set[str]:
        """Returns the models that any replica listed when it last answered, ready or not."""
        return {name for replica in self.replicas for name in (*replica.ready, *replica.not_ready)}

    def versions(self, model: str) -> list[str]:
        """Returns the versions that some replica serves, oldest first."""
        served = {v for replica in self.replicas if not replica.problem for v in replica.ready.get(model, ())}
        return sorted(served, key=int)

    def serving(self, model: str, version: str) -> list[Replica]:
        return [replica for replica in self.replicas if replica.serves(model, version)]

    def pick(self, model: str, version: str) -> Replica | None:
        """Returns the least busy replica that serves this version."""
        serving = self.serving(model, version)
        if len(serving) < 2:
            return serving[0] if serving else None
        return min(serving, key=lambda each: (each.is_deprioritized(model), each.in_flight, random.random()))

    def resolve(self, model: str, version: str | None, *, load: bool) -> ModelSpec:
        """Finds this version, or the latest. Raises `Unavailable`, `VersionMissing` or `JobRejected`."""
        if not (self.serving(model, version) if version else self.versions(model)):
            self._names_asked = dict.fromkeys([*self._names_asked, model][-_MOST_NAMES_ASKED:])
            self.refresh()
        load_errors = [r.load(model) for r in self._lacking(model)] if load else []
        versions = self.versions(model)
        if not versions:
            raise self._why_not(model, next(filter(None, load_errors), None))
        if version and version not in versions:
            raise VersionMissing(
                f"model {model!r} has no version {version} ready, only {', '.join(versions)}"
            )
        return self.describe(model, version or versions[-1]).spec

    def may_serve_decoupled(self, replica: Replica) -> bool:
        ready = [(model, version) for model, versions in replica.ready.items() for version in versions]
        try:
            return not replica.lists_models or any(
                self.describe(*each, max_age=10).spec.decoupled for each in ready
            )
        except Unavailable:
            return True

    def may_get_version(self, model: str, version: str) -> bool:
        """Returns whether a version may be served later: it is in a repository, or a replica is down."""
        return any(r.problem or version in r.not_ready.get(model, ()) for r in self.replicas)

    def describe(self, model: str, version: str, max_age: float = SPEC_SECONDS) -> Description:
        known = self._described.get((model, version))
        if known and time.monotonic() - known.read_at < max_age:
            return known
        problem = f"model {model!r} is not ready"
        for replica in self.serving(model, version):
            try:
                self._described[model, version] = described = _describe(replica, model, version)
                return described
            except TritonError as error:
                problem = f"Triton at {replica.address}: {error}"
        self.refresh()
        raise Unavailable(problem)

    def _lacking(self, model: str) -> list[Replica]:
        return [r for r in self.replicas if not r.problem and model in r.not_ready and model not in r.ready]

    def _why_not(self, model: str, load_error: str | None) -> Exception:
        up = [replica for replica in self.replicas if not replica.problem]
        if not up:
            problems = "; ".join(f"{replica.address}: {replica.problem}" for replica in self.replicas)
            urls = ", ".join(self._settings.triton_url)
            return Unavailable(f"Triton is unavailable ({problems or f'no address found for {urls}'})")
        if lacking := self._lacking(model):
            reasons = load_error or "; ".join(sorted(set(lacking[0].not_ready[model].values())))
            return Unavailable(f"model {model!r} is not ready on Triton ({reasons})")
        if not all(replica.lists_models for replica in up):
            return Unavailable(
                f"model {model!r} is not ready, or unknown: Triton's model index is closed to us"
            )
        known = sorted({name for replica in up for name in (*replica.ready, *replica.not_ready)})
        hint = did_you_mean(model, known) or f" (it has {', '.join(known[:20]) or 'none'})"
        return JobRejected(f"Triton has no model {model!r}{hint}", "model_not_found")

    def _replicas_at(self, url: str) -> list[Replica]:
        old = {replica.address: replica for replica in self._by_url.get(url, ())}
        # If the name server is down, the known replicas stay.
        addresses = addresses_of(url) or list(old)
        replicas = [old.pop(at) if at in old else self._connect(at, url) for at in addresses]
        self._retired += old.values()
        return replicas

    def _connect(self, address: str, url: str) -> Replica:
        return Replica(address, GrpcTransport(address, url, self._settings), tls_problem(self._settings))


class ReplicaPools:
    """Models with the same connection settings share their channels."""

    def __init__(self, settings: WorkerSettings) -> None:
        by_connection: dict[str, ReplicaPool] = {}

        def pool_for(own: ModelSettings) -> ReplicaPool:
            headers = {name: value.get_secret_value() for name, value in own.triton_headers.items()}
            connection = repr([headers, *(getattr(own, name) for name in _CONNECTION_FIELDS)])
            return by_connection.setdefault(connection, ReplicaPool(own))

        self.default = pool_for(settings)
        self._by_model = {model: pool_for(settings.of_model(model)) for model in settings.models}
        self.all = list(by_connection.values())

    def of(self, model: str) -> ReplicaPool:
        return self._by_model.get(model, self.default)


def addresses_of(url: str) -> list[str]:
    """Returns an address for each server behind `host:port`. IPv4 wins, so that no server counts twice."""
    host, _, port = url.rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    v4 = {f"{place[0]}:{port}" for family, *_, place in found if family == socket.AF_INET}
    return sorted(v4 or {f"[{place[0]}]:{port}" for *_, place in found})


def _describe(replica: Replica, model: str, version: str) -> Description:
    config = as_json(replica.ask("ModelConfig", name=model, version=version).config)
    steps = [_describe(replica, *step).spec for step in step_models(config)]
    return Description(ModelSpec.parse(config, version, steps), config, time.monotonic())
