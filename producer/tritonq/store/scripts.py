"""Loads and runs the Lua scripts. `lua/lib/01_core.lua` describes how they take their arguments."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

import orjson
from redis.exceptions import NoScriptError

from tritonq.store.connection import Command, Connection

FORMAT = 1
_FOLDER = files("tritonq.store") / "lua"
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def drop_none(**fields: Any) -> dict[str, Any]:
    """The fields that are not None, since JSON's null is not Lua's nil."""
    return {name: value for name, value in fields.items() if value is not None}


class Script:
    def __init__(self, name: str, *, works_when_full: bool = True) -> None:
        self._name = name
        self._flags = " flags=allow-oom" if works_when_full else ""

    @cached_property
    def _source(self) -> bytes:
        body = (_FOLDER / f"{self._name}.lua").read_text("utf-8")
        source = f"local reply = (function()\n{body}\nend)()\nwrite_jobs() write_figures() return reply"
        # Lua makes each function anew at every run, so a script gets only those that it needs.
        for statement in reversed(_library()):
            function = re.match(r"local function (\w+)", statement)
            if not function or re.search(rf"\b{function[1]}\(", source):
                source = statement + source
        return f"#!lua{self._flags}\n{source}".encode()

    @cached_property
    def _sha(self) -> str:
        return hashlib.sha1(self._source, usedforsecurity=False).hexdigest()

    def __call__(
        self, redis: Connection, blobs: Sequence[bytes] = (), patience: float | None = None, /, **args: Any
    ) -> Any:
        return self.followed_by(redis, [], blobs, args, patience)[0]

    def followed_by(
        self,
        redis: Connection,
        commands: Sequence[Command],
        blobs: Sequence[bytes],
        args: dict[str, Any],
        patience: float | None = None,
    ) -> list[Any]:
        """The replies of the script and of the commands that follow it on the same connection."""
        arguments = _arguments(redis, blobs, args)
        try:
            return redis.pipeline([("EVALSHA", self._sha, *arguments), *commands], patience=patience)
        except NoScriptError:
            return redis.pipeline([("EVAL", self._source, *arguments), *commands], patience=patience)

    def in_transaction(self, redis: Connection, blobs: Sequence[bytes] = (), /, **args: Any) -> Command:
        """The command, with the source: an unknown hash would leave the others done without the script."""
        return ("EVAL", self._source, *_arguments(redis, blobs, args))


@cache
def _library() -> list[str]:
    """The top-level statements of `lua/lib`, in order. Each begins with `local`."""
    text = "".join(file.read_text("utf-8") for file in sorted((_FOLDER / "lib").iterdir(), key=str))
    return re.split(r"(?m)^(?=local )", re.sub(r"(?m)^ *--.*\n", "", text))


def _arguments(redis: Connection, blobs: Sequence[bytes], args: dict[str, Any]) -> Command:
    given = drop_none(**args)
    try:
        return (0, redis.prefix, orjson.dumps(given), *blobs)
    except TypeError:  # orjson is quicker, but takes no named tuple, huge int or subclass of str as a key.
        return (0, redis.prefix, to_json(given), *blobs)
