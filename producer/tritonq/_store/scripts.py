"""Loads and runs the Lua scripts. `lua/lib/1_core.lua` describes how they take their arguments."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from importlib.resources import files
from typing import Any

from redis.exceptions import NoScriptError

from tritonq._store.connection import Command, Connection

FORMAT = 1
_FOLDER = files("tritonq._store") / "lua"
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def present(**fields: Any) -> dict[str, Any]:
    """The fields that are not None, since JSON's null is not Lua's nil."""
    return {name: value for name, value in fields.items() if value is not None}


class Script:
    def __init__(self, name: str, *, works_when_full: bool = True) -> None:
        self._name = name
        self._flags = " flags=allow-oom" if works_when_full else ""

    @cached_property
    def _source(self) -> bytes:
        library = sorted((_FOLDER / "lib").iterdir(), key=lambda file: file.name)
        return "\n".join(
            [
                f"#!lua{self._flags}",
                *(file.read_text("utf-8") for file in library),
                "local reply = (function()",
                (_FOLDER / f"{self._name}.lua").read_text("utf-8"),
                "end)()",
                "write_jobs() write_figures() return reply",
            ]
        ).encode()

    @cached_property
    def _sha(self) -> str:
        return hashlib.sha1(self._source, usedforsecurity=False).hexdigest()

    def __call__(
        self, redis: Connection, blobs: Sequence[bytes] = (), patience: float | None = None, /, **args: Any
    ) -> Any:
        return self.then(redis, [], blobs, args, patience)[0]

    def then(
        self,
        redis: Connection,
        after: Sequence[Command],
        blobs: Sequence[bytes],
        args: dict[str, Any],
        patience: float | None = None,
    ) -> list[Any]:
        """The replies of the script and of the commands that follow it on the same connection."""
        arguments = _arguments(redis, blobs, args)
        try:
            return redis.pipeline([("EVALSHA", self._sha, *arguments), *after], patience=patience)
        except NoScriptError:
            return redis.pipeline([("EVAL", self._source, *arguments), *after], patience=patience)

    def after(
        self, redis: Connection, before: Sequence[Command], blobs: Sequence[bytes], args: dict[str, Any]
    ) -> Any:
        """Runs commands and then the script, in one transaction.

        It sends the source, because an unknown hash would leave the commands done without the script.
        """
        return redis.transaction([*before, ("EVAL", self._source, *_arguments(redis, blobs, args))])[-1]


def _arguments(redis: Connection, blobs: Sequence[bytes], args: dict[str, Any]) -> Command:
    return (0, redis.prefix, to_json(present(**args)), *blobs)
