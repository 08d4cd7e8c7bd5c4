"""Where an assembler keeps one output. Rows arrive in any order, may differ in shape, and may be missing."""

import math
from array import array as int_array
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from tritonq.client.spill import SpillBuffer
from tritonq.core.settings import MIB
from tritonq.core.tensors import Array, Column, filled

Shape = tuple[int, ...]


class MemoryColumn:
    """Becomes one array, or a list with an array for each row if their shapes differ."""

    def __init__(self, count: int, like: Array) -> None:
        self._array = np.empty((count, *like.shape[1:]), like.dtype)
        self._written = np.zeros(count, bool)
        self._other_shapes: dict[int, Array] = {}

    def place(self, rows: slice | Array, array: Array) -> None:
        if array.shape[1:] == self._array.shape[1:] and array.dtype == self._array.dtype:
            self._array[rows], self._written[rows] = array, True
        else:
            numbers = range(rows.start, rows.stop) if isinstance(rows, slice) else rows.tolist()
            self._other_shapes.update((row, array[offset, ...].copy()) for offset, row in enumerate(numbers))

    def finish(self, valid: Array) -> Column:
        if not self._other_shapes and np.array_equal(self._written, valid):
            if not valid.all():
                self._array[~valid] = filled(1, self._array)
            return self._array
        # A row whose own answer had length 1 on axis 0 was stored without that axis. It gets it back.
        rank = max(self._array.ndim - 1, *(array.ndim for array in self._other_shapes.values()), 0)
        rows = {row: self._array[row, ...] for row in np.flatnonzero(self._written).tolist()}
        rows = {row: np.array(array, ndmin=rank) for row, array in (self._other_shapes | rows).items()}
        # A row gets an empty array if it is not valid, or if the model left this output out of its answer.
        empty = np.empty(0, self._array.dtype)
        return [rows.get(row, empty) for row in range(len(self._written))]


class SpilledColumn:
    """Encodes rows into a spill buffer as they arrive, and reads their bytes back in row order."""

    def __init__(self, like: Array, encode: Callable[[Array], bytes], folder: Path | None = None) -> None:
        self.dtype, self.elements = like.dtype, 0
        self._encode, self._default_shape, self._spill = encode, like.shape[1:], SpillBuffer(folder)
        self._shapes: dict[Shape, int] = {}
        self._runs = int_array("q")
        """Five numbers for each run of consecutive rows: its rows, its bytes, and the number of its shape."""

    @property
    def ragged(self) -> bool:
        return len(self._shapes) > 1

    @property
    def row_shape(self) -> Shape:
        """The shape of a row. Of ragged rows, one with the most dimensions."""
        return max(self._shapes, key=len, default=self._default_shape)

    def place(self, rows: slice | Array, array: Array) -> None:
        if not isinstance(rows, slice):
            breaks = np.flatnonzero(np.diff(rows) != 1) + 1
            for begin, end in pairwise([0, *breaks.tolist(), len(rows)]):
                self.place(slice(int(rows[begin]), int(rows[end - 1]) + 1), array[begin:end])
            return
        offset, shape = self._spill.size, self._shapes.setdefault(array.shape[1:], len(self._shapes))
        self._spill.write(self._encode(array))
        self._runs.extend((rows.start, rows.stop, offset, self._spill.size, shape))
        self.elements += array.size

    def shape(self, count: int) -> Shape:
        """Returns the shape of `count` rows. Ragged rows are laid end to end."""
        return (self.elements,) if self.ragged else (count, *self.row_shape)

    def size(self, count: int) -> int:
        """Returns how many bytes `runs` gives."""
        missing = math.prod(self.shape(count)) - self.elements
        return self._spill.size + (missing and missing * len(self._filler()))

    def runs(self, count: int) -> Iterator[tuple[int, Shape | None, Iterator[bytes]]]:
        """Yields runs of rows in order, each as its length, its row shape and its bytes.

        Shapes are padded in front with ones to the same rank. Missing rows have no shape. Their bytes are
        fillers, or nothing if the column is ragged.
        """
        rank, next_row = len(self.row_shape), 0
        shapes = [(1,) * (rank - len(shape)) + shape for shape in self._shapes]
        table = np.frombuffer(self._runs, np.int64).reshape(-1, 5)
        for number in np.argsort(table[:, 0]):
            start, stop, begin, end, shape = table[number].tolist()
            yield from self._missing(start - next_row)
            yield stop - start, shapes[shape], self._spill.read(begin, end)
            next_row = stop
        yield from self._missing(count - next_row)

    def _missing(self, count: int) -> Iterator[tuple[int, None, Iterator[bytes]]]:
        row = self._filler() * math.prod(self.row_shape) if count and not self.ragged else b""
        at_once = max(1, MIB // max(8, len(row)))
        for done in range(0, count, at_once):
            rows = min(at_once, count - done)
            yield rows, None, iter([row * rows])

    def _filler(self) -> bytes:
        return self._encode(filled(1, np.empty(0, self.dtype)))
