"""Holds one output on disk until its shape and type are known, which a .npy header needs first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import IO, Any

import msgpack
import numpy as np

from tritonq.core.errors import InvalidInput
from tritonq.core.tensors import BFLOAT16, Array, filled, pack, unpack

_FILLERS_AT_ONCE = 1024


class Spool:
    """Items, each a row or a response, in order. A failed row is a gap."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file = name, file
        self._shapes: set[tuple[int, ...]] = set()
        self._dtype: np.dtype[Any] = np.dtype(object)
        self._width, self._is_text = 1, True
        self.size = 0

    @property
    def ragged(self) -> bool:
        return len(self._shapes) > 1

    @property
    def item_shape(self) -> tuple[int, ...]:
        return max(self._shapes, key=len)

    @property
    def dtype(self) -> np.dtype[Any]:
        """Bytes become fixed-width strings, since NumPy could keep them as they are only by pickling."""
        if self._dtype.hasobject:
            return np.dtype(f"{'U' if self._is_text else 'S'}{self._width}")
        return self._dtype

    def add(self, start: int, items: Array) -> None:
        if items.dtype == BFLOAT16:
            items = items.astype(np.float32)  # .npy has no such type, and this is exact.
        if items.dtype.hasobject:
            self._measure(items)
        self._shapes.add(items.shape[1:])
        self._dtype, self.size = items.dtype, self.size + items.size
        self._file.write(msgpack.packb([start, pack(items)]))

    def stacked(self, count: int) -> Iterator[Array]:
        """`count` items of one shape, with fillers in the gaps."""
        form = np.empty((0, *self.item_shape), self._dtype)
        return map(self._converted, _without_gaps(self._stored(), count, form))

    def flat(self) -> Iterator[Array]:
        return (self._converted(items.ravel()) for _, items in self._stored())

    def shapes(self, count: int) -> Iterator[Array]:
        """The shape of each of `count` items, and zeros in the gaps."""
        rank = len(self.item_shape)
        each = (
            (start, np.tile(np.array((*[1] * rank, *items.shape[1:])[-rank:], np.int64), (len(items), 1)))
            for start, items in self._stored()
        )
        return _without_gaps(each, count, np.empty((0, rank), np.int64))

    def _stored(self) -> Iterator[tuple[int, Array]]:
        self._file.seek(0)
        for start, packed in msgpack.Unpacker(self._file, max_buffer_size=0):
            yield start, unpack(packed)

    def _measure(self, items: Array) -> None:
        for value in items.flat:
            if value.endswith(b"\0"):
                raise InvalidInput(
                    f"output {self._name!r} has bytes that end in NUL, which NumPy would drop: write .jsonl"
                )
            self._width = max(self._width, len(value))
            self._is_text = self._is_text and value.decode(errors="replace").encode() == value

    def _converted(self, items: Array) -> Array:
        if items.dtype.hasobject and self._is_text:
            return np.array([value.decode() for value in items.flat], self.dtype)
        return items.astype(self.dtype, copy=False)


def _without_gaps(runs: Iterable[tuple[int, Array]], count: int, form: Array) -> Iterator[Array]:
    def fillers(start: int, stop: int) -> Iterator[Array]:
        return (filled(min(_FILLERS_AT_ONCE, stop - at), form) for at in range(start, stop, _FILLERS_AT_ONCE))

    done = 0
    for start, items in runs:
        yield from fillers(done, start)
        yield items
        done = start + len(items)
    yield from fillers(done, count)
