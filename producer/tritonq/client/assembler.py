"""Puts stored pieces back in row order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tritonq.core.codec import Piece
from tritonq.core.results import Part, Result
from tritonq.core.tensors import Array, Column, filled


class _Output:
    """One array, until a row of another shape turns it into a list with an array a row."""

    def __init__(self, count: int, like: Array) -> None:
        self._array = np.empty((count, *like.shape[1:]), like.dtype)
        self._written = np.zeros(count, bool)
        self._others: dict[int, Array] = {}

    def place(self, where: slice | Array, array: Array) -> None:
        if array.shape[1:] == self._array.shape[1:] and array.dtype == self._array.dtype:
            self._array[where], self._written[where] = array, True
        else:
            rows = range(where.start, where.stop) if isinstance(where, slice) else where.tolist()
            self._others.update((row, array[offset, ...].copy()) for offset, row in enumerate(rows))

    def column(self, valid: Array) -> Column:
        if not self._others and np.array_equal(self._written, valid):
            if not valid.all():
                self._array[~valid] = filled(1, self._array)
            return self._array
        # A row has nothing here if it is not valid, or if the model left this output out of its answer.
        nothing = np.empty(0, self._array.dtype)
        return [
            self._array[row, ...].copy() if written else self._others.get(row, nothing)
            for row, written in enumerate(self._written.tolist())
        ]


class Rows:
    """Gathers the outputs of the rows from `first` on."""

    def __init__(self, first: int, count: int) -> None:
        self._first = first
        self._complete: dict[str, Array] = {}
        self._outputs: dict[str, _Output] = {}
        self._forms: dict[str, Array] = {}
        self.valid = np.zeros(count, bool)
        self.errors: dict[int, str] = {}

    def add(self, start: int, stop: int, piece: Piece) -> None:
        if piece.errors:
            self.errors.update(piece.errors)
            self._forms.update(piece.tensors)
        elif piece.rows is None and stop - start == len(self.valid):
            self._complete = {name: array.copy() for name, array in piece.tensors.items()}
            self.valid.fill(True)
        else:
            first = self._first
            where = slice(start - first, stop - first) if piece.rows is None else piece.rows - first
            self.valid[where] = True
            for name, array in piece.tensors.items():
                if name not in self._outputs:
                    self._outputs[name] = _Output(len(self.valid), array)
                self._outputs[name].place(where, array)

    def outputs(self) -> dict[str, Any]:
        return (
            self._complete
            or {name: output.column(self.valid) for name, output in self._outputs.items()}
            or {name: filled(len(self.valid), form) for name, form in self._forms.items()}
        )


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


def result_of(piece: Piece, rows: int, model_version: str | None) -> Result:
    """The result of a job whose output is this one piece."""
    if piece.errors or piece.rows is not None:
        merger = Merger(rows)
        merger.add(0, rows, piece, 1)
        return merger.result(model_version)
    outputs = {name: array.copy() for name, array in piece.tensors.items()}
    valid = np.ones(rows, bool)
    return Result(_outputs=outputs, valid=valid, errors={}, responses=None, model_version=model_version)
