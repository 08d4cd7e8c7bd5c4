"""Where a large job's tensors are kept: its blocks in one hash, and its finished pieces in another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tritonq.store.connection import Command, Connection
from tritonq.store.scripts import Script

_KEEP_UPLOAD = Script("keep_upload")
UPLOAD_TTL_MS = 60_000
_UPLOAD_AHEAD_BYTES = 8 << 20
LUA_BYTES = 64 * 1024
"""Lua hashes every byte of a string that it sees, so anything larger goes around the scripts."""


def upload(redis: Connection, job_id: str, fields: Iterable[tuple[int | str, Sequence[Any]]]) -> None:
    """Adds to an input that expires unless its submit follows. Each value comes as the buffers that make it.

    Several are sent before any reply is read, so that Redis stores one while the next is on its way.
    """
    key, size = redis.key("input", job_id), 0
    keep = _KEEP_UPLOAD.in_transaction(redis, id=job_id, ttl_ms=UPLOAD_TTL_MS)
    commands: list[Command] = []
    for field, buffers in fields:
        views = [memoryview(buffer) for buffer in buffers]
        value = [view.cast("B") for view in views if view.nbytes]
        commands += [("MULTI",), ("HSET", key, field, value), keep, ("EXEC",)]
        if (size := size + sum(map(len, value))) >= _UPLOAD_AHEAD_BYTES:
            redis.pipeline(commands)
            commands, size = [], 0
    if commands:
        redis.pipeline(commands)


def abandon_upload(redis: Connection, job_id: str) -> None:
    redis.pipeline([("UNLINK", redis.key("input", job_id))], patience=0)


def read_input(redis: Connection, job_id: str, field: int | str) -> bytes | None:
    data: bytes | None = redis.execute("HGET", redis.key("input", job_id), field)
    return data


def place_piece(redis: Connection, job_id: str, start: int, data: bytes) -> Command:
    """The command that puts a piece in its place, for the commit in the same transaction to keep or drop."""
    return ("HSETNX", redis.key("output", job_id), f"piece:{start}", [memoryview(data)])


def read_piece(redis: Connection, job_id: str, start: int, stop: int) -> bytes | None:
    """None if it is gone, or if these rows have since been committed again in other pieces."""
    stored: list[bytes | None] = redis.execute(
        "HMGET", redis.key("output", job_id), f"piece:{start}", f"stop:{start}"
    )
    return stored[0] if stored[1] == b"%d" % stop else None


def read_response(redis: Connection, job_id: str, number: int) -> bytes | None:
    data: bytes | None = redis.execute("HGET", redis.key("output", job_id), f"response:{number}")
    return data


def piece_start(redis: Connection, job_id: str, position: int) -> int:
    """The start of the last piece that starts at or before a position, or 0."""
    key, cursor, best = redis.key("output", job_id), b"0", 0
    while True:
        cursor, found = redis.execute("HSCAN", key, cursor, "MATCH", "stop:*", "COUNT", 1000)
        starts = (int(field.removeprefix(b"stop:")) for field in found[::2])
        best = max([best, *(start for start in starts if start <= position)])
        if cursor == b"0":
            return best
