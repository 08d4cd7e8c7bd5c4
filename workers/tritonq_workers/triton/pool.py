"""The replicas behind one set of connection settings: which is up, and which gets the next chunk."""

import hashlib
import random
import socket
import threading
import time
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any, NamedTuple

from tritonq.core.text import did_you_mean
from tritonq_workers.planning.spec import ModelSpec, step_models
from tritonq_workers.planning.validation import JobRejected
from tritonq_workers.settings import ModelSettings, WorkerSettings
from tritonq_workers.triton.failures import TritonError
from tritonq_workers.triton.grpc.transport import GrpcTransport
from tritonq_workers.triton.inventory import LISTING_SECONDS
from tritonq_workers.triton.question import ASK_SECONDS, PROMPT_SECONDS, Question
from tritonq_workers.triton.replica import Replica
from tritonq_workers.triton.transport import as_json
from tritonq_workers.triton_url import TritonUrl

SPEC_SECONDS = 1.0
_MOST_NAMES_ASKED = 256
_CONNECTION_FIELDS = [
    name
    for name in ModelSettings.model_fields
    if name.startswith("triton_") and name not in ("triton_priority", "triton_queue_timeout", "triton_model")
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
    def __init__(self, settings: ModelSettings, first_model: str = "") -> None:
        """`first_model` tells apart two pools whose settings differ only in a secret."""
        self._settings = settings
        urls = [TritonUrl.parse(url) for url in settings.triton_url]
        self.has_streams = not urls[0].is_http
        self.is_local = any(url.is_loopback for url in urls)
        """Its address means another Triton on each host."""
        identity = [_connection(settings), first_model, self.is_local and socket.gethostname()]
        self.name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        """The same in every process that reaches these replicas in the same way."""
        self._by_url: dict[str, list[Replica]] = {}
        self._retired: list[Replica] = []
        self._described: dict[tuple[str, str], Description] = {}
        self._names_asked: dict[str, float] = {}
        self._check_lock = threading.Lock()
        self._checked_at = 0.0

    @property
    def settings(self) -> ModelSettings:
        return self._settings

    @property
    def replicas(self) -> list[Replica]:
        return [replica for replicas in self._by_url.values() for replica in replicas]

    @property
    def up(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.problem]

    def check(self) -> None:
        """Looks the addresses up and asks every replica if it is up. Concurrent callers share the work."""
        wanted_at = time.monotonic()
        with self._check_lock:
            if self._checked_at > wanted_at:
                return
            self._checked_at = time.monotonic()
            self._by_url = {url: self._replicas_at(url) for url in self._settings.triton_url}
            for replica in [replica for replica in self._retired if not replica.in_flight]:
                self._retired.remove(replica)
                replica.problem = "its address has left the name's records"
                replica.transport.close()
            # A retired replica is checked too, or its last calls could hang on a silent connection.
            for _ in zip_longest(*(replica.check() for replica in (*self.replicas, *self._retired))):
                pass

    def refresh(self, *models: str) -> None:
        """Checks the replicas, and asks again about these models, or about all that jobs have named."""
        self.check()
        self.ask_about(models or list(self._names_asked), max_age=0)

    def ask_about(self, models: Iterable[str], max_age: float, wait: float = PROMPT_SECONDS) -> bool:
        """Asks which versions of these models are ready. Returns whether every replica that is up said."""
        return _answered([r.inventory.ask_about(model, max_age) for model in models for r in self.up], wait)

    def list_loaded(self) -> bool:
        """Keeps up with the models that are loaded. Returns whether every replica that is up said."""
        listed = _answered([replica.inventory.ask_for_loaded() for replica in self.up], PROMPT_SECONDS)
        indexes = [each.inventory.ask_for_index() for each in self.up if not each.inventory.lists_loaded]
        return _answered(indexes, PROMPT_SECONDS) and listed

    def list_all(self) -> None:
        """Finds every model, however long that takes. This is for commands, since it lists the storage."""
        self.check()
        inventories = [replica.inventory for replica in self.up]
        _answered([inventory.ask_for_index(max_age=0) for inventory in inventories], LISTING_SECONDS)
        _answered([inventory.ask_for_loaded() for inventory in inventories], LISTING_SECONDS)
        self.ask_about(self.listed(), max_age=0, wait=LISTING_SECONDS)

    def listed(self) -> set[str]:
        """Returns the models that any replica had when it last answered, ready or not."""
        inventories = [replica.inventory for replica in self.replicas]
        return {name for each in inventories for name in {*each.ready, *each.indexed} - each.ambiguous}

    def names_asked(self, since: float) -> list[str]:
        """Returns the models that jobs have named since that time."""
        return [model for model, at in self._names_asked.copy().items() if at >= since]

    def lacks(self, model: str) -> bool:
        """Returns whether every replica is up, and has just said that it has no such model."""
        if not self.replicas or self.up != self.replicas or not self.ask_about([model], SPEC_SECONDS):
            return False
        if model in self.listed():
            return False
        indexes = [replica.inventory.look_for(model) for replica in self.replicas]
        return _answered(indexes, PROMPT_SECONDS) and model not in self.listed()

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
        return min(serving, key=lambda each: (each.in_flight, random.random()))

    def resolve(self, model: str, version: str | None, *, load: bool) -> ModelSpec:
        """Finds this version, or the latest. Raises `Unavailable`, `VersionMissing` or `JobRejected`."""
        if len(self._names_asked) >= _MOST_NAMES_ASKED:
            self._names_asked = {}
        self._names_asked[model] = time.monotonic()
        self.ask_about([model], SPEC_SECONDS)
        if not self._has(model, version):
            self._search(model, version, load=load)
        # Only the index says whether a replica that lacks the model could load it.
        unsure = [r for r in self.up if r.inventory.has_only_index or (load and model not in r.ready)]
        indexes = [r.inventory.look_for(model, to_load=load, max_age=SPEC_SECONDS) for r in unsure]
        may_load = _answered(indexes, PROMPT_SECONDS) and load
        load_errors = [r.load(model) for r in self._lacking(model)] if may_load else []
        versions = self.versions(model)
        if not versions:
            raise self._why_not(model, next(filter(None, load_errors), None))
        if version and version not in versions:
            raise VersionMissing(
                f"model {model!r} has no version {version} ready, only {', '.join(versions)}"
            )
        return self.describe(model, version or versions[-1]).spec

    def check_transport(self, spec: ModelSpec) -> None:
        """Raises `JobRejected` if this pool's transport cannot call such a model."""
        if spec.decoupled and not self.has_streams:
            raise JobRejected(
                f"model {spec.name!r} is decoupled, and Triton serves such a model only over gRPC: set "
                f'triton_url = "host:port", with its gRPC port, in [models.{spec.name}]',
                "model_error",
            )

    def may_serve_decoupled(self, replica: Replica) -> bool:
        self.list_loaded()
        ready = [(model, version) for model, versions in replica.ready.items() for version in versions]
        knows_all = ready and replica.inventory.has_listed
        try:
            return not knows_all or any(self.describe(*each, max_age=10).spec.decoupled for each in ready)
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
                self._described[model, version] = described = _describe(replica, model, version, max_age)
                return described
            except TritonError as error:
                problem = f"Triton at {replica.address}: {error}"
        self.refresh(model)
        raise Unavailable(problem)

    def _has(self, model: str, version: str | None) -> bool:
        return bool(self.serving(model, version) if version else self.versions(model))

    def _search(self, model: str, version: str | None, *, load: bool) -> None:
        """Asks anew for a model that seems missing. Raises `Unavailable` if it is too early to tell."""
        self.check()
        answered = self.ask_about([model], max_age=0, wait=ASK_SECONDS)
        if answered and not self._has(model, version):
            answered = _answered([r.inventory.look_for(model, to_load=load) for r in self.up], ASK_SECONDS)
        if not (answered or self._has(model, version)):
            raise Unavailable(f"Triton has not said yet whether it has model {model!r}")

    def _lacking(self, model: str) -> list[Replica]:
        return [r for r in self.replicas if not r.problem and model in r.not_ready and model not in r.ready]

    def _why_not(self, model: str, load_error: str | None) -> Exception:
        up = self.up
        if not up:
            problems = "; ".join(f"{replica.address}: {replica.problem}" for replica in self.replicas)
            urls = ", ".join(self._settings.triton_url)
            return Unavailable(f"Triton is unavailable ({problems or f'no address found for {urls}'})")
        if any(model in replica.inventory.ambiguous for replica in up):
            why = "so no request can reach it: call the ensemble that it is a step of, or rename it"
            return JobRejected(
                f"Triton has a model {model!r} in several namespaces, {why}", "model_not_found"
            )
        if lacking := self._lacking(model):
            reasons = load_error or "; ".join(sorted(set(lacking[0].not_ready[model].values())))
            return Unavailable(f"model {model!r} is not ready on Triton ({reasons})")
        if any(model in replica.inventory.indexed for replica in up):
            return Unavailable(f"model {model!r} is not ready on Triton")
        if not all(replica.lists_models for replica in up):
            return Unavailable(
                f"model {model!r} is not ready, or unknown: Triton's model index is closed to us"
            )
        known = sorted({name for replica in up for name in (*replica.ready, *replica.inventory.indexed)})
        hint = did_you_mean(model, known) or f" (it has {', '.join(known[:20]) or 'none'})"
        return JobRejected(f"Triton has no model {model!r}{hint}", "model_not_found")

    def _replicas_at(self, url: str) -> list[Replica]:
        old = {replica.address: replica for replica in self._by_url.get(url, ())}
        # If the name server is down, the known replicas stay.
        addresses = addresses_of(url) or dict.fromkeys(old, "")
        replicas = [old.pop(at) if at in old else self._connect(at, url, ip) for at, ip in addresses.items()]
        self._retired += old.values()
        return replicas

    def _connect(self, address: str, url: str, ip: str) -> Replica:
        if (parsed := TritonUrl.parse(url)).is_http:
            # It is imported only here, so that a worker on gRPC does not load aiohttp.
            from tritonq_workers.triton.http.transport import HttpTransport

            return Replica(address, HttpTransport(parsed, ip, self._settings), self._settings)
        return Replica(address, GrpcTransport(address, url, self._settings), self._settings)


class ReplicaPools:
    """Models with the same connection settings share their channels."""

    def __init__(self, settings: WorkerSettings) -> None:
        by_connection: dict[str, ReplicaPool] = {}

        def pool_for(own: ModelSettings, model: str = "") -> ReplicaPool:
            headers = {name: value.get_secret_value() for name, value in own.triton_headers.items()}
            return by_connection.setdefault(repr([headers, _connection(own)]), ReplicaPool(own, model))

        self.default = pool_for(settings)
        self._by_model = {
            model: pool_for(settings.of_model(model), model) for model in sorted(settings.models)
        }
        self.all = list(by_connection.values())

    def of(self, model: str) -> ReplicaPool:
        return self._by_model.get(model, self.default)


def addresses_of(url: str) -> dict[str, str]:
    """Returns the address and the IP of each replica behind a URL. IPv4 wins, so that none counts twice."""
    try:
        parsed = TritonUrl.parse(url)
        found = socket.getaddrinfo(parsed.host, parsed.port, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return {}
    v4 = [place for family, *_, place in found if family == socket.AF_INET]
    ips = {str(place[0]) for place in v4 or [place for *_, place in found]}
    return {parsed.replica_address(ip): ip for ip in sorted(ips)}


def _connection(settings: ModelSettings) -> str:
    """Returns the connection settings as text, with the headers' values masked."""
    return repr([getattr(settings, name) for name in _CONNECTION_FIELDS])


def _answered(questions: list[Question], seconds: float) -> bool:
    """Waits for all the questions, and returns whether all were answered in time."""
    return all([question.answered(seconds) for question in questions])  # noqa: C419


def _describe(replica: Replica, model: str, version: str, max_age: float) -> Description:
    config = as_json(replica.inventory.config(model, version, max_age))
    steps = [_step_spec(replica, *step, max_age) for step in step_models(config)]
    return Description(ModelSpec.parse(config, version, steps), config, time.monotonic())


def _step_spec(replica: Replica, model: str, version: str, max_age: float) -> ModelSpec:
    try:
        return _describe(replica, model, version, max_age).spec
    except TritonError as error:
        if not error.failure.is_ambiguous:
            raise
    # The ensemble reaches the step in its own namespace, but no client can read that step's configuration.
    return ModelSpec(model, version, 0, {}, {}, merges_requests=True, one_row_requests=True)
