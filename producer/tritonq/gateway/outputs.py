"""One output of a result. Its rows are encoded in the order in which they ran, and read in their own."""

from __future__ import annotations

import math
from array import array as int_array
from collections.abc import Iterator

import numpy as np

from tritonq.core.tensors import DATATYPES, Array, filled, to_raw
from tritonq.gateway import values
from tritonq.gateway.spool import Content, Spool, Stretch, joined, listed, repeated

_RUN_FIELDS = 5


class Output:
    def __init__(self, name: str, form: Array, *, binary: bool, quote_int64: bool) -> None:
        self._name, self._binary, self._quote_int64 = name, binary, quote_int64
        self._form = np.empty((0, *form.shape[1:]), form.dtype)
        self._spool = Spool()
        self._shapes: dict[tuple[int, ...], int] = {}
        self._runs = int_array("q")
        """For each run of rows: its start and stop, its span in the spool, and the number of its shape."""
        self._whole_shape: tuple[int, ...] | None = None
        self._elements = 0
        self._rows = 0
        self._in_order = True

    def add(self, start: int, rows: Array) -> None:
        offset = self._spool.size
        self._in_order &= not self._runs or self._runs[1 - _RUN_FIELDS] == start
        self._rows += len(rows)
        self._spool.write(self._encode(rows))
        self._elements += rows.size
        shape = self._shapes.setdefault(rows.shape[1:], len(self._shapes))
        self._runs.extend((start, start + len(rows), offset, self._spool.size, shape))

    def add_whole(self, tensor: Array) -> None:
        """For an output whose axis 0 need not be rows."""
        self._spool.write(self._encode(tensor))
        self._whole_shape = tensor.shape

    def finish(self, start: int, stop: int) -> tuple[Content, Content]:
        """Its JSON object and its binary data, for these rows. Those that never came are filled in."""
        row_shapes: list[Content] = []
        if self._whole_shape is not None:
            shape, data = self._whole_shape, self._spool.all()
        elif len(self._shapes) == 1 and self._in_order and self._rows == stop - start:
            shape, data = (self._rows, *next(iter(self._shapes))), self._spool.all()
        elif len(self._shapes) > 1:
            shape, data = (self._elements,), Stretch(self._spool.size, self._data(start, stop, b""))
            row_shapes = [b',"row_shapes":', listed(self._row_shapes(start, stop))]
        else:
            row_shape = next(iter(self._shapes), self._form.shape[1:])
            shape = (stop - start, *row_shape)
            absent = math.prod(shape) - self._elements
            filler = self._encode(filled(1, np.empty(0, self._form.dtype))) if absent else b""
            row = filler * math.prod(row_shape)
            data = Stretch(self._spool.size + absent * len(filler), self._data(start, stop, row))

        head = values.dumps({"name": self._name, "datatype": DATATYPES[self._form.dtype], "shape": shape})
        if self._binary:
            size = b',"parameters":{"binary_data_size":%d}}' % len(data)
            return joined(head[:-1], *row_shapes, size), data
        return joined(head[:-1], *row_shapes, b',"data":', listed(data), b"}"), b""

    def _encode(self, tensor: Array) -> bytes:
        if self._binary:
            return to_raw(tensor)
        return b"," + values.to_json(tensor, quote_int64=self._quote_int64) if tensor.size else b""

    def _in_row_order(self, start: int, stop: int) -> Iterator[tuple[int, list[int] | None]]:
        """A number of rows with their place in the spool and their shape, or with None if they are absent."""
        runs = np.frombuffer(self._runs, np.int64).reshape(-1, _RUN_FIELDS)
        for number in np.argsort(runs[:, 0]):
            first, last, *run = runs[number].tolist()
            yield first - start, None
            yield last - first, run
            start = last
        yield stop - start, None

    def _data(self, start: int, stop: int, filler_row: bytes) -> Iterator[bytes]:
        for rows, run in self._in_row_order(start, stop):
            if rows:
                yield from self._spool.read(*run[:2]) if run else repeated(filler_row, rows)

    def _row_shapes(self, start: int, stop: int) -> Content:
        texts, spool = [b"," + values.dumps(shape) for shape in self._shapes], Spool()
        for rows, run in self._in_row_order(start, stop):
            spool.write((texts[run[2]] if run else b",[0]") * rows)
        return spool.all()
