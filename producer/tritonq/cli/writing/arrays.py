"""NumPy's .npy and .npz, which `numpy.load` reads without pickle."""

import math
import zipfile
from collections.abc import Iterable, Iterator
from itertools import pairwise, repeat
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from tritonq.cli.writing.outcome import Outcome, RowGroup
from tritonq.client.columns import SpilledColumn
from tritonq.core.errors import InvalidInput
from tritonq.core.tensors import BFLOAT16, Array, from_raw, to_raw


class _Entry(NamedTuple):
    """One array of the file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: Iterable[bytes]


def write_npy(file: BinaryIO, outcome: Outcome) -> None:
    outputs = _Outputs(file, outcome)
    entries = dict(outputs.entries())
    if outputs.decoupled:
        problem = "the model streams responses: write .npz or .jsonl"
    elif len(outputs.columns) > 1:
        problem = f"the outputs are {sorted(outputs.columns)}: choose one with --only, or write .npz"
    elif len(entries) != 1:
        problem = f"{'the rows differ in shape' if entries else 'no row is done'}: write .npz or .jsonl"
    else:
        return _write(file, *entries.values())
    raise InvalidInput(f"a .npy file holds one array, but {problem}")


def write_npz(file: BinaryIO, outcome: Outcome) -> None:
    outputs = _Outputs(file, outcome)
    with zipfile.ZipFile(file, "w") as archive:
        for name, entry in (*outputs.entries(), *outputs.row_entries()):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write(member, entry)


class _Outputs:
    """Holds the outputs until their shapes and types are known, which a .npy header needs first."""

    def __init__(self, file: BinaryIO, outcome: Outcome) -> None:
        # They spill beside the file, since the temporary folder may be small or in memory.
        self._outcome, self._folder = outcome, Path(file.name).parent
        self._valid = np.ones(outcome.rows, bool)
        self._whole: set[str] = set()
        self._response_rows: dict[str, list[int]] = {}
        self._text_types: dict[str, tuple[str, int]] = {}
        self.columns: dict[str, SpilledColumn] = {}
        self.decoupled = False
        for group in outcome.groups:
            self._add(group)

    def entries(self) -> Iterator[tuple[str, _Entry]]:
        for name, column in self.columns.items():
            count = len(self._response_rows[name] if self.decoupled else self._valid)
            count = 1 if name in self._whole else count
            shape = column.row_shape if name in self._whole else column.shape(count)
            text_type = self._text_types.get(name)
            dtype = np.dtype(f"{text_type[0]}{text_type[1]}") if text_type else column.dtype
            yield name, _Entry(shape, dtype, _data(column, count, dtype))
            if column.ragged:
                shapes = _row_shapes(column, count)
                yield f"{name}.shapes", _Entry((count, len(column.row_shape)), np.dtype(np.int64), shapes)
            if self.decoupled:
                yield f"{name}.rows", _entry(np.array(self._response_rows[name], np.int64))

    def row_entries(self) -> Iterator[tuple[str, _Entry]]:
        if self._outcome.lines is not None:
            yield "_line", _entry(self._outcome.lines)
        if not self._valid.all():
            yield "_valid", _entry(self._valid)

    def _add(self, group: RowGroup) -> None:
        self._valid[list(group.errors)] = False
        self.decoupled = group.responses is not None
        for response in group.responses or ():
            for name, array in response.items():
                rows = self._response_rows.setdefault(name, [])
                self._place(name, len(rows), array[np.newaxis])
                rows.append(group.start)
        for name, column in group.outputs.items():
            if group.whole:
                if name in self._whole:
                    raise InvalidInput(f"output {name!r} comes in pieces that are not rows: write .jsonl")
                self._whole.add(name)
                self._place(name, 0, column[np.newaxis])
                continue
            for before, stop in pairwise([group.start - 1, *sorted(group.errors), group.stop]):
                good = column[before + 1 - group.start : stop - group.start]
                arrays = [row[np.newaxis] for row in good] if isinstance(good, list) else [good]
                for offset, array in enumerate(arrays):
                    if len(array):
                        self._place(name, before + 1 + offset, array)

    def _place(self, name: str, start: int, rows: Array) -> None:
        if rows.dtype == BFLOAT16:
            rows = rows.astype(np.float32)  # .npy has no such type, and this is exact.
        if rows.dtype.hasobject:
            self._measure_text(name, rows)
        if name not in self.columns:
            self.columns[name] = SpilledColumn(rows, to_raw, self._folder)
        self.columns[name].place(slice(start, start + len(rows)), rows)

    def _measure_text(self, name: str, rows: Array) -> None:
        """Bytes become fixed-width strings, since NumPy could keep them as they are only by pickling."""
        kind, width = self._text_types.get(name, ("U", 1))
        for value in rows.flat:
            if value.endswith(b"\0"):
                raise InvalidInput(
                    f"output {name!r} has bytes that end in NUL, which NumPy would drop: write .jsonl"
                )
            kind = kind if value.decode(errors="replace").encode() == value else "S"
            width = max(width, len(value))
        self._text_types[name] = kind, width


def _data(column: SpilledColumn, count: int, dtype: np.dtype[Any]) -> Iterator[bytes]:
    for rows, shape, chunks in column.runs(count):
        if not column.dtype.hasobject:
            yield from chunks
        elif shape is not None:
            values = from_raw(b"".join(chunks), column.dtype, rows * math.prod(shape))
            assert values is not None
            texts = [each.decode() for each in values] if dtype.kind == "U" else values
            yield np.array(texts, dtype).tobytes()
        elif not column.ragged:
            yield from repeat(np.zeros(column.row_shape, dtype).tobytes(), rows)


def _row_shapes(column: SpilledColumn, count: int) -> Iterator[bytes]:
    """Yields each row's shape. A missing row has zeros."""
    for rows, shape, _ in column.runs(count):
        yield np.array([0] * len(column.row_shape) if shape is None else shape, np.int64).tobytes() * rows


def _entry(array: Array) -> _Entry:
    return _Entry(array.shape, array.dtype, [array.tobytes()])


def _write(file: IO[bytes], entry: _Entry) -> None:
    npy.write_array_header_1_0(file, {"descr": entry.dtype.str, "fortran_order": False, "shape": entry.shape})
    file.writelines(entry.chunks)
