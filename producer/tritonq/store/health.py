"""The replicas that call a model ready and yet fail its requests, as the workers have found them."""

from collections.abc import Collection
from typing import NamedTuple

from tritonq.store import catalog
from tritonq.store.connection import Connection
from tritonq.store.exchange import Command

KEPT_MS = 30_000
"""How long a report or a shared row lasts, unless a worker renews it."""
_REPORTS, _GOOD_ROW = "health", "good_row"
_NO_REPLICA = "-"


class ModelVersion(NamedTuple):
    model: str
    version: str


class ModelReplica(NamedTuple):
    """One version of a model on one replica."""

    model: str
    version: str
    address: str


class Reports(NamedTuple):
    broken: dict[ModelReplica, str]
    """The error with which each broken replica last failed."""
    rows_wanted: set[ModelVersion]
    """The models that some worker has to probe, and so needs a good row for."""


def read(redis: Connection, patience: float | None = None) -> Reports:
    current, _ = _read(redis, patience)
    broken = {where: problem for where, problem in current.items() if where.address != _NO_REPLICA}
    return Reports(broken, {ModelVersion(where.model, where.version) for where in current})


def report_broken(redis: Connection, where: ModelReplica, problem: str) -> None:
    key, (_, expired) = redis.key(_REPORTS), _read(redis, 0)
    write: Command = ("HSET", key, _field(where), f"{redis.now_ms(0)} {problem}")
    tidy: list[Command] = [("HDEL", key, *expired)] if expired else []
    redis.pipeline([*tidy, ("MULTI",), write, ("PEXPIRE", key, KEPT_MS), ("EXEC",)], patience=0)


def report_working(redis: Connection, where: ModelReplica) -> None:
    redis.execute("HDEL", redis.key(_REPORTS), _field(where), patience=0)


def ask_for_good_row(redis: Connection, of: ModelVersion) -> None:
    report_broken(redis, ModelReplica(*of, _NO_REPLICA), "")


def share_good_row(redis: Connection, of: ModelVersion, row: bytes) -> None:
    """Stores a row for the other workers. If one is stored already, that one stays for longer."""
    if not redis.execute("PEXPIRE", _row_key(redis, of), KEPT_MS, patience=0):
        redis.execute("SET", _row_key(redis, of), row, "PX", KEPT_MS, patience=0)


def shared_good_row(redis: Connection, of: ModelVersion) -> bytes | None:
    row: bytes | None = redis.execute("GET", _row_key(redis, of), patience=0)
    return row


def drop_good_row(redis: Connection, of: ModelVersion) -> None:
    redis.execute("DEL", _row_key(redis, of), patience=0)


def broken_everywhere(redis: Connection, broken: Collection[ModelReplica]) -> set[ModelVersion]:
    """Returns the model versions that are served only by replicas in `broken`."""
    replicas = catalog.replicas(redis) if broken else {}
    found = set()
    for model, version, _ in broken:
        serving = [at for at, each in replicas.items() if each.up and version in each.models.get(model, ())]
        if all(ModelReplica(model, version, address) in broken for address in serving):
            found.add(ModelVersion(model, version))
    return found


def _read(redis: Connection, patience: float | None) -> tuple[dict[ModelReplica, str], list[bytes]]:
    """Returns the current reports, and the fields of the expired ones. Redis 7.0 cannot expire a field."""
    flat = redis.execute("HGETALL", redis.key(_REPORTS), patience=patience)
    oldest = redis.now_ms(patience) - KEPT_MS if flat else 0
    current, expired = {}, []
    for field, value in zip(flat[::2], flat[1::2], strict=True):
        address, version, model = field.decode().split(" ", 2)
        reported_at, problem = value.decode().split(" ", 1)
        if int(reported_at) > oldest:
            current[ModelReplica(model, version, address)] = problem
        else:
            expired.append(field)
    return current, expired


def _field(where: ModelReplica) -> str:
    return f"{where.address} {where.version} {where.model}"


def _row_key(redis: Connection, of: ModelVersion) -> str:
    return redis.key(_GOOD_ROW, f"{of.version}:{of.model}")
