"""Inputs and outputs that are too large to pass through a script, or references to them."""

from collections.abc import Iterable, Sequence
from typing import Any

from tritonq.core.buffers import BufferList
from tritonq.store.connection import Connection
from tritonq.store.exchange import Command
from tritonq.store.scripts import Script

SMALL_BYTES = 64 * 1024
"""A payload of up to this size is small, and travels through the scripts. Lua hashes every byte it sees."""
UPLOAD_TTL_MS = 60_000
Field = int | str
"""A part of a job's input: a block's number, "index" or "cuts"."""
PIPELINED_BYTES = 8 << 20
"""An upload sends this much before it reads Redis's replies, and gives a draft's workers the new rows."""
_KEEP_UPLOAD, _ADVANCE_UPLOAD = Script("jobs/keep_upload"), Script("jobs/advance_upload")
_DISCARD_UPLOAD = Script("jobs/discard_upload")
_SLOWEST_BYTES_PER_MS = 100


class RedisPayloads:
    """Keeps a job's input blocks in one Redis hash, and its output in another."""

    def __init__(self, redis: Connection) -> None:
        self._redis = redis

    def write_input(
        self, job_id: str, fields: Iterable[tuple[Field, Sequence[Any]]], *, has_draft: bool = False
    ) -> None:
        """Adds fields, each given as a list of buffers, to an upload that expires unless it is submitted."""
        key, size = self._redis.key("input", job_id), 0
        keep = _KEEP_UPLOAD.command(self._redis, id=job_id, ttl_ms=UPLOAD_TTL_MS)
        commands: list[Command] = []
        # Several blocks are sent before any reply is read, so Redis stores one while the next is on its way.
        for field, buffers in fields:
            value = BufferList(buffers)
            if (transfer_ms := len(value) // _SLOWEST_BYTES_PER_MS) > UPLOAD_TTL_MS:
                # One huge row on a slow link must not outlast its upload.
                commands.append(_KEEP_UPLOAD.command(self._redis, id=job_id, ttl_ms=transfer_ms))
            commands += [("MULTI",), ("HSET", key, field, value.views), keep, ("EXEC",)]
            if (size := size + len(value)) >= PIPELINED_BYTES:
                advance = [_ADVANCE_UPLOAD.command(self._redis, id=job_id)] if has_draft else []
                (_ADVANCE_UPLOAD if advance else _KEEP_UPLOAD).send(self._redis, commands + advance)
                commands, size = [], 0
        if commands:
            _KEEP_UPLOAD.send(self._redis, commands)

    def keep_upload(self, job_id: str) -> None:
        _KEEP_UPLOAD(self._redis, id=job_id, ttl_ms=UPLOAD_TTL_MS)

    def advance_upload(self, job_id: str) -> None:
        """Gives the workers the rows of a draft that have arrived."""
        _ADVANCE_UPLOAD(self._redis, id=job_id)

    def discard_input(self, job_id: str) -> None:
        """Removes an upload that will not be submitted, with any output that its rows have given."""
        _DISCARD_UPLOAD(self._redis, (), 0, id=job_id)

    def read_input(self, job_id: str, field: Field) -> bytes | None:
        data: bytes | None = self._redis.fetch_large("HGET", self._redis.key("input", job_id), field)
        return data

    def read_blocks(self, job_id: str, numbers: Sequence[int]) -> list[bytes | None]:
        return list(self._redis.fetch_large("HMGET", self._redis.key("input", job_id), *numbers))

    def stage_piece(self, job_id: str, start: int, buffers: list[memoryview]) -> Command:
        """Returns the Redis command that adds a piece, to be sent in one transaction with its commit."""
        return ("HSETNX", self._redis.key("output", job_id), f"piece:{start}", buffers)

    def read_piece(self, job_id: str, start: int, stop: int) -> bytes | None:
        """Returns None if the piece is gone, or if its rows have been committed again in other pieces."""
        data, stored_stop = self._read_output(job_id, f"piece:{start}", f"stop:{start}")
        return data if stored_stop == b"%d" % stop else None

    def read_response(self, job_id: str, number: int) -> bytes | None:
        return self._read_output(job_id, f"response:{number}")[0]

    def _read_output(self, job_id: str, *fields: str) -> list[bytes | None]:
        """Does not wait out an outage, because the reader does, for as long as its caller allows."""
        return list(self._redis.fetch_large("HMGET", self._redis.key("output", job_id), *fields, patience=0))
