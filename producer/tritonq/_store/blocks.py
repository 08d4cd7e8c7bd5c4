"""Where tensors are kept: a job's blocks in one hash, and its finished pieces in another."""

from __future__ import annotations

from collections.abc import Sequence

from tritonq._store.connection import Command, Connection

UPLOAD_TTL_MS = 60_000
LUA_BYTES = 64 * 1024
"""Lua hashes every byte of a string that it sees, so anything larger goes around the scripts."""


def upload(redis: Connection, job_id: str, field: int | str, data: bytes) -> None:
    """Adds to an input that expires unless its submit follows."""
    key = redis.key("input", job_id)
    redis.transaction([("HSET", key, field, memoryview(data)), ("PEXPIRE", key, UPLOAD_TTL_MS)])


def abandon_upload(redis: Connection, job_id: str) -> None:
    redis.pipeline([("UNLINK", redis.key("input", job_id))], patience=0)


def read_input(redis: Connection, job_id: str, field: int | str) -> bytes | None:
    data: bytes | None = redis.execute("HGET", redis.key("input", job_id), field)
    return data


def place_piece(redis: Connection, job_id: str, start: int, data: bytes) -> Command:
    """The command that puts a piece in its place, for the commit in the same transaction to keep or drop."""
    return ("HSETNX", redis.key("output", job_id), f"piece:{start}", memoryview(data))


def read_output(redis: Connection, job_id: str, kind: str, cursors: Sequence[int]) -> list[bytes | None]:
    fields = [f"{kind}:{cursor}" for cursor in cursors]
    data: list[bytes | None] = redis.execute("HMGET", redis.key("output", job_id), *fields)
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
