"""NumPy's .npy and .npz, which `numpy.load` reads without pickle."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from tritonq.cli.writing.outcome import Outcome, Span
from tritonq.cli.writing.spool import Spool
from tritonq.core.errors import InvalidInput
from tritonq.core.tensors import Array


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    pieces: Iterable[Array]


def write_npy(file: BinaryIO, outcome: Outcome) -> None:
    with ExitStack() as cleanup:
        outputs = _Outputs(file, outcome, cleanup)
        entries = dict(outputs.entries())
        if outputs.decoupled:
            problem = "the model streams responses: write .npz or .jsonl"
        elif len(outputs.spools) > 1:
            problem = f"the outputs are {sorted(outputs.spools)}: choose one with --only, or write .npz"
        elif len(entries) != 1:
            problem = f"{'the rows differ in shape' if entries else 'no row is done'}: write .npz or .jsonl"
        else:
            return _write(file, *entries.values())
    raise InvalidInput(f"a .npy file holds one array, but {problem}")


def write_npz(file: BinaryIO, outcome: Outcome) -> None:
    with ExitStack() as cleanup, zipfile.ZipFile(file, "w") as archive:
        outputs = _Outputs(file, outcome, cleanup)
        for name, entry in (*outputs.entries(), *outputs.about_rows()):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write(member, entry)


class _Outputs:
    """Spools all outputs beside the file, since the temporary folder may be small or in memory."""

    def __init__(self, file: BinaryIO, outcome: Outcome, cleanup: ExitStack) -> None:
        self._outcome, self._folder, self._cleanup = outcome, Path(file.name).parent, cleanup
        self._valid = np.ones(outcome.rows, bool)
        self._wholes: dict[str, tuple[int, ...]] = {}
        self._rows_of: dict[str, list[int]] = {}
        self.spools: dict[str, Spool] = {}
        self.decoupled = False
        for span in outcome.spans:
            self._add(span)

    def entries(self) -> Iterator[tuple[str, _Entry]]:
        for name, spool in self.spools.items():
            count = len(self._rows_of[name]) if self.decoupled else self._outcome.rows
            if name in self._wholes:
                yield name, _Entry(self._wholes[name], spool.dtype, spool.flat())
            elif spool.ragged:
                yield name, _Entry((spool.size,), spool.dtype, spool.flat())
                shape = (count, len(spool.item_shape))
                yield f"{name}.shapes", _Entry(shape, np.dtype(np.int64), spool.shapes(count))
            else:
                yield name, _Entry((count, *spool.item_shape), spool.dtype, spool.stacked(count))
            if self.decoupled:
                yield f"{name}.rows", _entry(np.array(self._rows_of[name], np.int64))

    def about_rows(self) -> Iterator[tuple[str, _Entry]]:
        if self._outcome.lines is not None:
            yield "_line", _entry(self._outcome.lines)
        if not self._valid.all():
            yield "_valid", _entry(self._valid)

    def _add(self, span: Span) -> None:
        self._valid[list(span.errors)] = False
        self.decoupled = span.responses is not None
        for response in span.responses or ():
            for name, array in response.items():
                rows = self._rows_of.setdefault(name, [])
                self._spool(name).add(len(rows), array[np.newaxis])
                rows.append(span.start)
        for name, column in span.outputs.items():
            if span.whole:
                self._add_whole(name, column)
                continue
            for before, stop in pairwise([span.start - 1, *sorted(span.errors), span.stop]):
                good = column[before + 1 - span.start : stop - span.start]
                for offset, items in enumerate(
                    [row[np.newaxis] for row in good] if type(good) is list else [good]
                ):
                    if len(items):
                        self._spool(name).add(before + 1 + offset, items)

    def _add_whole(self, name: str, array: Array) -> None:
        if name in self._wholes:
            raise InvalidInput(f"output {name!r} comes in pieces that are not rows: write .jsonl")
        self._wholes[name] = array.shape
        self._spool(name).add(0, array[np.newaxis])

    def _spool(self, name: str) -> Spool:
        if name not in self.spools:
            file = self._cleanup.enter_context(TemporaryFile(dir=self._folder))  # noqa: SIM115
            self.spools[name] = Spool(name, file)
        return self.spools[name]


def _entry(array: Array) -> _Entry:
    return _Entry(array.shape, array.dtype, [array])


def _write(file: IO[bytes], entry: _Entry) -> None:
    npy.write_array_header_1_0(file, {"descr": entry.dtype.str, "fortran_order": False, "shape": entry.shape})
    for piece in entry.pieces:
        file.write(piece.tobytes())
