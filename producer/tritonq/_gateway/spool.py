"""Bytes of a known length that need not be in memory: how a response is put together."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from tritonq._settings import MIB


class Stretch(NamedTuple):
    size: int
    chunks: Iterable[bytes]


def joined(*parts: bytes | Stretch) -> Stretch:
    stretches = [part if isinstance(part, Stretch) else Stretch(len(part), [part]) for part in parts]
    return Stretch(sum(each.size for each in stretches), (c for each in stretches for c in each.chunks))


def listed(items: Stretch) -> Stretch:
    """A JSON list of items that each begin with a comma."""

    def without_first_comma() -> Iterator[bytes]:
        chunks = filter(None, items.chunks)
        yield next(chunks, b"")[1:]
        yield from chunks

    return joined(b"[", Stretch(max(0, items.size - 1), without_first_comma()), b"]")


def repeated(item: bytes, times: int) -> Iterator[bytes]:
    at_once = max(1, MIB // max(1, len(item)))
    for done in range(0, times, at_once):
        yield item * min(at_once, times - done)


def in_blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, in pieces that are worth a trip to a thread and a write to a socket."""
    block = bytearray()
    for chunk in chunks:
        block += chunk
        if len(block) >= MIB:
            yield bytes(block)
            block.clear()
    yield bytes(block)


class Spool:
    """Written to its end, and then read. It moves to a temporary file, which lives as long as it does."""

    def __init__(self) -> None:
        self.size = 0
        self._memory = bytearray()
        self._file: IO[bytes] | None = None

    def write(self, data: bytes) -> None:
        self.size += len(data)
        if self._file is None and self.size > MIB:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.write(self._memory)
            self._memory = bytearray()
        if self._file:
            self._file.write(data)
        else:
            self._memory += data

    def read(self, start: int, stop: int) -> Iterator[bytes]:
        if self._file is None:
            yield bytes(self._memory[start:stop])
            return
        self._file.flush()
        for at in range(start, stop, MIB):
            yield os.pread(self._file.fileno(), min(MIB, stop - at), at)

    def all(self) -> Stretch:
        return Stretch(self.size, self.read(0, self.size))
