"""Puts stored pieces back in row order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tritonq._format import Piece
from tritonq._results import Part, Result
from tritonq._tensors import Array, Column, filled


class Rows:
    """Fills one array an output, for the rows from `first` on."""

    def __init__(self, first: int, count: int) -> None:
        self._first = first
        self._columns: dict[str, Column] = {}
        self._forms: dict[str, Array] = {}
        self._whole = False
        self.valid = np.zeros(count, bool)
        self.errors: dict[int, str] = {}

    def add(self, start: int, stop: int, piece: Piece) -> None:
        if piece.errors:
            self.errors.update(piece.errors)
            self._forms.update(piece.tensors)
            return
        where = (
            slice(start - self._first, stop - self._first) if piece.rows is None else piece.rows - self._first
        )
        self.valid[where] = True
        self._whole = piece.whole
        for name, array in piece.tensors.items():
            self._columns[name] = array.copy() if piece.whole else self._place(name, where, array)

    def outputs(self) -> dict[str, Any]:
        count = len(self.valid)
        if not (self._whole or self.valid.all()):
            for name, column in self._columns.items():
                self._columns[name] = _fill(column, np.flatnonzero(~self.valid))
        return self._columns or {name: filled(count, form) for name, form in self._forms.items()}

    def _place(self, name: str, where: slice | Array, array: Array) -> Column:
        column = self._columns.get(name)
        if column is None:
            column = np.empty((len(self.valid), *array.shape[1:]), array.dtype)
        if isinstance(column, np.ndarray):
            if column.shape[1:] == array.shape[1:] and column.dtype == array.dtype:
                column[where] = array
                return column
            column = [column[row, ...].copy() if ok else column[:0] for row, ok in enumerate(self.valid)]
        rows = range(where.start, where.stop) if isinstance(where, slice) else where.tolist()
        for offset, row in enumerate(rows):
            column[row] = array[offset, ...].copy()
        return column


def _fill(column: Column, missing: Array) -> Column:
    if isinstance(column, np.ndarray):
        column[missing] = filled(1, column)
    else:
        for row in missing:
            column[row] = np.empty(0, column[row].dtype)
    return column


class RowOrder:
    """Turns pieces that come in the order of their positions into parts in the order of their rows."""

    def __init__(self) -> None:
        self._held: list[tuple[int, int, Piece]] = []
        self._rows_reached = 0

    def add(self, start: int, stop: int, piece: Piece) -> Iterator[Part]:
        self._held.append((start, stop, piece))
        self._rows_reached = max(
            self._rows_reached, stop if piece.rows is None else int(piece.rows.max()) + 1
        )
        if self._rows_reached > stop:
            return  # Some row before the last one seen is still to come.
        first = self._held[0][0]
        rows = Rows(first, stop - first)
        for held in self._held:
            rows.add(*held)
        self._held.clear()
        errors = dict(sorted(rows.errors.items()))
        yield Part(start=first, stop=stop, outputs=rows.outputs(), errors=errors, cursor=str(stop))


def response_part(cursor: int, attempt: int, piece: Piece) -> Part:
    outputs = {name: array.copy() for name, array in piece.tensors.items()}
    return Part(
        outputs=outputs, errors=dict(piece.errors), cursor=str(cursor), attempt=attempt, **piece.response
    )


class Merger:
    """Builds a job's whole result."""

    def __init__(self, rows: int) -> None:
        self._rows = Rows(0, rows)
        self._responses: dict[int, tuple[int, list[dict[str, Array]]]] = {}
        self._requests = rows

    def add(self, before: int, after: int, piece: Piece, attempt: int) -> None:
        if not piece.response:
            self._rows.add(before, after, piece)
            return
        part = response_part(after, attempt, piece)
        if part.start not in self._responses or self._responses[part.start][0] != attempt:
            self._responses[part.start] = (attempt, [])
        if part.outputs:
            self._responses[part.start][1].append(part.outputs)
        self._rows.valid[part.start : part.stop] = part.final and not part.errors
        self._rows.errors.update(part.errors)
        if piece.whole:
            self._requests = 1

    def result(self, model_version: str | None) -> Result:
        responses = None
        if self._responses:
            responses = [self._responses.get(row, (0, []))[1] for row in range(self._requests)]
        return Result(
            _outputs=self._rows.outputs(),
            valid=self._rows.valid,
            errors=dict(sorted(self._rows.errors.items())),
            responses=responses,
            model_version=model_version,
        )
