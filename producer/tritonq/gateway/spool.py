"""Bytes of a known length that need not be in memory: how a response is put together."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from tritonq.core.settings import MIB


@dataclass(frozen=True, slots=True)
class Stretch:
    """Bytes that are made as they are read, once."""

    size: int
    chunks: Iterable[bytes]

    def __len__(self) -> int:
        return self.size


Content = bytes | Stretch


def chunks_of(content: Content) -> Iterable[bytes]:
    return content.chunks if isinstance(content, Stretch) else [content]


def joined(*parts: Content) -> Content:
    at_hand = [part for part in parts if isinstance(part, bytes)]
    if len(at_hand) == len(parts):
        return b"".join(at_hand)
    return Stretch(sum(map(len, parts)), (chunk for part in parts for chunk in chunks_of(part)))


def listed(items: Content) -> Content:
    """A JSON list of items that each begin with a comma."""
    if isinstance(items, bytes):
        return b"[%b]" % items[1:]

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

    def all(self) -> Content:
        return Stretch(self.size, self.read(0, self.size)) if self._file else bytes(self._memory)
