"""Assembles and runs the Lua scripts. `lua/include/script.lua` describes how they get their arguments."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from importlib.resources import files
from typing import Any

import msgspec
from redis.exceptions import NoScriptError, ResponseError

from tritonq.core.errors import ScriptError
from tritonq.core.options import drop_none
from tritonq.store.connection import Connection
from tritonq.store.exchange import Command

_FOLDER = files("tritonq.store") / "lua"
_CLOSING = "end local reply = main() for _, write in ipairs(script.at_exit) do write() end return reply"
_FUNCTION = re.compile(r"^(?:local )?function ([\w.]+)\((?:.* end$|.*\n(?:(?: .*)?\n)*end$)", re.MULTILINE)
_ON_DEMAND = {
    *("headroom", "job_index", "leases", "memory", "merging", "messages", "meters", "objects", "parking"),
    *("pauses", "permits", "progress", "shares", "slices", "uploads"),
    *("tenant_backlog", "tenant_limits", "tenant_usage"),
}
"""The modules that many calls never reach. Each becomes a function that defines it on first use."""
_encode = msgspec.json.Encoder(enc_hook=str).encode  # The hook is for subclasses of str, such as NumPy's.


class Script:
    """A file in `lua/`. Redis has no `require`, so the modules that it requires are put in front of it."""

    def __init__(self, name: str, *, works_when_full: bool = True, on_demand: Iterable[str] = ()) -> None:
        """`on_demand` names modules to define on first use, in addition to those in `_ON_DEMAND`."""
        self._file, self._on_demand = f"{name}.lua", _ON_DEMAND.union(on_demand)
        self._flags = " flags=allow-oom" if works_when_full else ""

    def __call__(
        self, redis: Connection, blobs: Sequence[bytes] = (), patience: float | None = None, /, **args: Any
    ) -> Any:
        return self.run_before(redis, [], blobs, args, patience)[0]

    def run_before(
        self,
        redis: Connection,
        commands: Sequence[Command],
        blobs: Sequence[bytes],
        args: dict[str, Any],
        patience: float | None = None,
    ) -> list[Any]:
        """Runs the script and then `commands` on one connection, and returns all their replies."""
        arguments = _arguments(redis, blobs, args)
        try:
            return self.send(redis, [("EVALSHA", self._sha, *arguments), *commands], patience)
        except NoScriptError:
            return self.send(redis, [("EVAL", self._source, *arguments), *commands], patience)

    def command(self, redis: Connection, blobs: Sequence[bytes] = (), /, **args: Any) -> Command:
        """Returns a command for a transaction. It has the source: an unknown hash would skip the script."""
        return ("EVAL", self._source, *_arguments(redis, blobs, args))

    def send(
        self, redis: Connection, commands: Sequence[Command], patience: float | None = None
    ) -> list[Any]:
        """Sends commands that include this script, and reports an error in it with its file and line."""
        try:
            return redis.pipeline(commands, patience=patience)
        except NoScriptError:
            raise
        except ResponseError as error:
            number = int(re.findall(r"user_script:(\d+)", str(error))[0])
            problem = re.sub(r"user_script:\d+: | script: \w+, on @user_script:\d+\.", "", str(error))
            raise ScriptError(
                f"a Redis script failed at {self._lines[number - 1][0]} ({problem}): unless something else "
                "has changed tritonq's keys, this is a bug in tritonq, so please report it"
            ) from None

    @cached_property
    def _lines(self) -> list[tuple[str, str]]:
        """Each line of the assembled script, with the file and line number that it comes from."""
        lines = [(self._file, f"#!lua{self._flags}"), (self._file, "local exported")]
        for file, text in _inlined(_with_modules(self._file, {}), self._on_demand).items():
            lines += [(file, "local function main()")] if file == self._file else []
            lines += [(f"{file}:{number}", line) for number, line in enumerate(text.splitlines(), 1)]
        return [*lines, (self._file, _CLOSING)]

    @cached_property
    def _source(self) -> bytes:
        return "\n".join(line for _, line in self._lines).encode()

    @cached_property
    def _sha(self) -> str:
        return hashlib.sha1(self._source, usedforsecurity=False).hexdigest()


def _with_modules(file: str, texts: dict[str, str]) -> dict[str, str]:
    """Adds a file's text to `texts`, after those of the modules that it requires."""
    if file not in texts:
        text = _FOLDER.joinpath(file).read_text("utf-8")
        for name in re.findall(r"require '(\w+)'", text):
            _with_modules(f"include/{name}.lua", texts)
        texts[file] = text
    return texts


def _inlined(texts: dict[str, str], on_demand: set[str]) -> dict[str, str]:
    """Turns the modules' functions into locals, and blanks out the unused ones. Line numbers stay the same.

    Redis runs every definition again at each call, which is a large part of a short script's time.
    """
    used = _without_unused_functions([*texts.values()])
    source = "\0\n".join(_with_calls_to_load(text, on_demand) for text in used)
    source = re.sub(r"(?m)^local \w+ = require '\w+'$|^return \w+$(?=\n\0)", "", source)
    for module, name in re.findall(r"(?m)^function (\w+)\.(\w+)", source):
        if module not in on_demand:
            source = re.sub(_whole_word(f"{module}.{name}"), f"{module}_{name}", source)
    *modules, main = source.split("\0\n")
    scoped = [_in_own_scope(file, text, on_demand) for file, text in zip(texts, modules, strict=False)]
    return dict(zip(texts, [*scoped, main], strict=True))


def _without_unused_functions(texts: list[str]) -> list[str]:
    """Blanks out the functions that nothing calls. It works from the end, as only later code can call one."""
    kept: list[str] = []
    for text in reversed(texts):
        rest, later_files = text, "".join(kept)
        for function in reversed(list(_FUNCTION.finditer(text))):
            scope = rest if function[0].startswith("local") else rest + later_files
            if len(re.findall(_whole_word(function[1]), scope)) == 1:
                rest = rest.replace(function[0], "\n" * function[0].count("\n"))
        kept.insert(0, rest)
    return kept


def _with_calls_to_load(text: str, on_demand: set[str]) -> str:
    """Writes `module().name` for `module.name`, where the module is defined on demand."""
    for module in on_demand.intersection(re.findall(r"require '(\w+)'", text)):
        text = re.sub(rf"(?<![\w.]){module}\.(?=\w)", f"{module}().", text)
    return text


def _in_own_scope(file: str, text: str, on_demand: set[str]) -> str:
    """Leaves only a module's table and public functions in scope, since Lua allows 200 locals at a time."""
    module, body = file.removeprefix("include/").removesuffix(".lua"), text.removesuffix("\n")
    if module in on_demand:
        opening = f"local {module} do local defined function {module}() if defined then return defined end"
        return f"{opening} {body} defined = {module} return defined end end\n"
    public = ", ".join([module, *re.findall(r"(?m)^function (\w+)", text)])
    return f"local {public} do {body} exported = {module} end {module} = exported\n"


def _whole_word(name: str) -> str:
    """Returns a pattern that begins with the name itself, which `re` finds far faster than a boundary."""
    return rf"{re.escape(name)}\b(?<!\w{re.escape(name)})"


def _arguments(redis: Connection, blobs: Sequence[bytes], args: dict[str, Any]) -> Command:
    return (0, redis.prefix, _encode(drop_none(**args)), *blobs)  # JSON's null would not be Lua's nil.
