"""What the workers publish for everyone else: the models, the Triton replicas and themselves."""

import contextlib
import json
from collections.abc import Mapping, Sequence

from msgspec import Struct, field
from msgspec.json import decode, encode

from tritonq.core.errors import QueueFull
from tritonq.core.options import to_json
from tritonq.core.status import ModelInfo
from tritonq.store.connection import Connection
from tritonq.store.scripts import Script

_PUBLISH, _CHECK_IN = Script("system/publish"), Script("system/check_in")
_CATALOG, _MODEL_INFO = "catalogue", "about"
_MISALIGNED_SECONDS = 30 * 24 * 3600
_INFO_FIELDS = ("ready", "versions", "config", "metadata")


class CatalogEntry(Struct, omit_defaults=True):
    """What the scripts need to route a model's tasks and grant its permits. None keeps the stored value."""

    queue: str
    min_permits: int | None = field(default=None, name="fewest")
    max_permits: int | None = field(default=None, name="most")
    max_batch_size: int | None = None
    chunk_rows: int | bool | None = None
    """The most rows in one chunk, or False if a chunk is a whole job or sequence."""


class WorkerInfo(Struct):
    host: str
    pid: int
    slots: int
    processes: int
    queues: dict[str, bool]
    seen_at: int = 0


class ReplicaInfo(Struct):
    up: bool
    problem: str | None
    models: dict[str, list[str]]
    """The ready versions of each model."""
    seen_at: int = 0


def publish(
    redis: Connection,
    entries: Mapping[str, CatalogEntry],
    changed: Sequence[ModelInfo],
    gone: Sequence[str],
    replicas: Mapping[str, ReplicaInfo],
) -> None:
    infos = {info.name: to_json({name: getattr(info, name) for name in _INFO_FIELDS}) for info in changed}
    reports = {address: encode(info).decode() for address, info in replicas.items()}
    _PUBLISH(redis, entries=entries, model_info=infos, gone=gone, replicas=reports)


def check_in(redis: Connection, name: str, worker: WorkerInfo | None) -> None:
    """Records that a worker is consuming, or with None that it has left."""
    _CHECK_IN(redis, (), 0, name=name, worker=worker)


def entries(redis: Connection) -> dict[str, CatalogEntry]:
    return {name: decode(text, type=CatalogEntry) for name, text in _read(redis, _CATALOG)}


def has_model(redis: Connection, name: str) -> bool:
    return bool(redis.execute("HEXISTS", redis.key(_CATALOG), name, patience=0))


def mark_misaligned(redis: Connection, model: str, version: str) -> None:
    """Records that a model version has given an output whose axis 0 is not the request's rows."""
    with contextlib.suppress(QueueFull):
        redis.execute("SET", redis.key("misaligned", f"{version}:{model}"), 1, "EX", _MISALIGNED_SECONDS)


def is_misaligned(redis: Connection, model: str, version: str) -> bool:
    return redis.execute("GET", redis.key("misaligned", f"{version}:{model}")) is not None


def models(redis: Connection) -> list[ModelInfo]:
    stored = [(name, json.loads(text)) for name, text in _read(redis, _MODEL_INFO)]
    return [ModelInfo(name=name, **{each: info[each] for each in _INFO_FIELDS}) for name, info in stored]


def workers(redis: Connection) -> dict[str, WorkerInfo]:
    return {name: decode(text, type=WorkerInfo) for name, text in _read(redis, "workers")}


def replicas(redis: Connection) -> dict[str, ReplicaInfo]:
    found = {}
    for address, text in _read(redis, "replicas"):
        seen_at, report = text.split(b" ", 1)
        found[address] = decode(report, type=ReplicaInfo)
        found[address].seen_at = int(seen_at)
    return found


def _read(redis: Connection, kind: str) -> list[tuple[str, bytes]]:
    flat = redis.execute("HGETALL", redis.key(kind))
    return sorted(zip(map(bytes.decode, flat[::2]), flat[1::2], strict=True))
