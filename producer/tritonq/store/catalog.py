"""What the workers tell everyone else: the models, the replicas and themselves."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tritonq.store.connection import Connection
from tritonq.store.scripts import Script, drop_none, to_json

_PUBLISH, _CHECK_IN = Script("publish"), Script("check_in")
Json = dict[str, Any]


def publish(
    redis: Connection,
    entries: Mapping[str, Json],
    *,
    about: Mapping[str, Json] | None = None,
    gone: Sequence[str] = (),
    replicas: Mapping[str, Json] | None = None,
) -> None:
    """`entries` are what the scripts route and grant permits by; `about` and `replicas` are for people."""
    texts = {name: to_json(value) for name, value in (about or {}).items()}
    _PUBLISH(
        redis,
        models=[drop_none(name=name, entry=entry, about=texts.get(name)) for name, entry in entries.items()],
        gone=gone,
        replicas=[(address, to_json(health)) for address, health in (replicas or {}).items()],
    )


def check_in(redis: Connection, name: str, worker: Json | None) -> None:
    """Says that a worker is consuming, or with None that it has left."""
    _CHECK_IN(redis, (), 0, name=name, worker=worker)


def entries(redis: Connection) -> dict[str, Json]:
    return {name: json.loads(text) for name, text in read_hash(redis, "catalogue").items()}


def has_model(redis: Connection, name: str) -> bool:
    return bool(redis.pipeline([("HEXISTS", redis.key("catalogue"), name)], patience=0)[0])


def models(redis: Connection) -> dict[str, Json]:
    """For each model: `ready`, `versions`, and Triton's `config` and `metadata` in their HTTP form."""
    return {name: json.loads(text) for name, text in read_hash(redis, "about").items()}


def workers(redis: Connection) -> dict[str, Json]:
    """For each worker: `queues`, `slots`, `processes` and `seen_at`."""
    return {name: json.loads(text) for name, text in read_hash(redis, "workers").items()}


def replicas(redis: Connection) -> dict[str, Json]:
    """For each Triton replica: `up`, `problem`, `models` (name to ready versions) and `seen_at`."""
    reports = {address: text.split(" ", 1) for address, text in read_hash(redis, "replicas").items()}
    return {address: {**json.loads(text), "seen_at": int(at)} for address, (at, text) in reports.items()}


def read_hash(redis: Connection, kind: str, name: str | None = None) -> dict[str, str]:
    flat = [item.decode() for item in redis.execute("HGETALL", redis.key(kind, name))]
    return dict(zip(flat[::2], flat[1::2], strict=True))
