"""Puts a job's output back in row order. It is stored in the order in which the rows ran."""

from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from tritonq.client.columns import MemoryColumn, SpilledColumn
from tritonq.core.codec import OutputItem, ResponseInfo
from tritonq.core.cursor import Cursor
from tritonq.core.record import Snapshot
from tritonq.core.results import Part, Result
from tritonq.core.tensors import Array, filled

C = TypeVar("C", MemoryColumn, SpilledColumn)


class RowAssembler(Generic[C]):
    """Collects rows `start` to `stop`, and ignores others. A subclass decides where the outputs are kept."""

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop = start, stop
        self.valid = np.zeros(stop - start, bool)
        self.columns: dict[str, C] = {}
        self.empty_outputs: dict[str, Array] = {}
        """Each output as an array of zero rows, which shows its type even if no row has succeeded."""
        self.single_piece: Mapping[str, Array] = {}
        """The outputs, in place of `columns`, if one piece holds exactly the wanted rows in order."""
        self._rows_left = stop - start

    @property
    def complete(self) -> bool:
        return self._rows_left == 0

    def new_column(self, name: str, like: Array) -> C:
        raise NotImplementedError

    def add_response(self, item: OutputItem, response: ResponseInfo) -> None:
        raise NotImplementedError

    def add_error(self, row: int, message: str) -> None:
        raise NotImplementedError

    def add(self, item: OutputItem) -> None:
        piece = item.piece
        for row, message in piece.errors:
            if self.start <= row < self.stop:
                self.add_error(row, message)
        if response := piece.response:
            if self.start <= response.start < self.stop:
                self.add_response(item, response)
                if response.final:
                    self.valid[response.start - self.start : response.stop - self.start] = not piece.errors
                    self._rows_left -= response.stop - response.start
        elif item.answers_exactly(self.start, self.stop):
            self.single_piece, self._rows_left = piece.tensors, 0
            self.valid.fill(True)
        else:
            self._add_rows(item)

    def _add_rows(self, item: OutputItem) -> None:
        piece = item.piece
        taken: slice | Array
        places: slice | Array
        if piece.rows is None:
            first = max(item.start, self.start)
            count = max(0, min(item.stop, self.stop) - first)
            taken = slice(first - item.start, first - item.start + count)
            places = slice(first - self.start, first - self.start + count)
        else:
            taken = (self.start <= piece.rows) & (piece.rows < self.stop)
            places = piece.rows[taken].astype(np.int64) - self.start
            count = len(places)
        self._rows_left -= count
        self.valid[places] = not piece.errors
        for name, array in piece.tensors.items():
            if name not in self.empty_outputs:
                self.empty_outputs[name] = array[:0].copy()
            if count and not piece.errors:
                if name not in self.columns:
                    self.columns[name] = self.new_column(name, array)
                self.columns[name].place(places, array[taken])


class Responses:
    """Each row's responses from a decoupled model. When a row starts again, its earlier ones are dropped."""

    def __init__(self) -> None:
        self._by_row: dict[int, tuple[int, list[dict[str, Array]]]] = {}

    def add(self, part: Part) -> None:
        if part.start not in self._by_row or self._by_row[part.start][0] != part.attempt:
            self._by_row[part.start] = (part.attempt, [])
        if part.outputs:
            self._by_row[part.start][1].append(part.outputs)

    def pop(self, row: int) -> list[dict[str, Array]]:
        return self._by_row.pop(row, (0, []))[1]


class ResultAssembler(RowAssembler[MemoryColumn]):
    """Assembles rows in memory."""

    _responses: Responses | None = None
    _requests = 0
    _errors: dict[int, str] | None = None

    def errors(self) -> dict[int, str]:
        return dict(sorted(self._errors.items())) if self._errors else {}

    def add_error(self, row: int, message: str) -> None:
        self._errors = self._errors or {}
        self._errors[row] = message

    def new_column(self, name: str, like: Array) -> MemoryColumn:
        return MemoryColumn(len(self.valid), like)

    def add_response(self, item: OutputItem, response: ResponseInfo) -> None:
        self._responses = self._responses or Responses()
        self._responses.add(_response_part(item, response))
        self._requests = 1 if item.piece.whole else len(self.valid)

    def outputs(self) -> dict[str, Any]:
        return (
            {name: array.copy() for name, array in self.single_piece.items()}
            or {name: column.finish(self.valid) for name, column in self.columns.items()}
            or {name: filled(len(self.valid), a) for name, a in self.empty_outputs.items() if self._errors}
        )

    def result(self, model_version: str | None) -> Result:
        return Result(
            _outputs=self.outputs(),
            valid=self.valid,
            errors=self.errors(),
            responses=list(map(self._responses.pop, range(self._requests))) if self._responses else None,
            model_version=model_version,
        )


def single_piece_result(snapshot: Snapshot) -> Result | None:
    """Returns an ended job's result if its first piece is all of it, so that there is nothing to assemble."""
    record, items = snapshot.record, snapshot.items
    if not (record.ended and items and items[0].answers_exactly(0, record.rows)):
        return None
    return Result(
        _outputs={name: array.copy() for name, array in items[0].piece.tensors.items()},
        valid=np.ones(record.rows, bool),
        errors={},
        responses=None,
        model_version=record.model_version,
    )


class StreamAssembler:
    """Turns output items into parts in row order, each as soon as no row before it is missing."""

    def __init__(self) -> None:
        self._held: list[OutputItem] = []
        self._highest_row = -1

    def add(self, item: OutputItem) -> Iterator[Part]:
        if item.piece.response:
            yield _response_part(item, item.piece.response)
            return
        self._held.append(item)
        if item.piece.rows is not None:
            self._highest_row = max(self._highest_row, int(item.piece.rows.max()))
        if self._highest_row < item.stop:
            rows = ResultAssembler(self._held[0].start, item.stop)
            for held in self._held:
                rows.add(held)
            self._held.clear()
            start, stop = rows.start, rows.stop
            yield Part(start=start, stop=stop, outputs=rows.outputs(), errors=rows.errors(), cursor=str(stop))


def _response_part(item: OutputItem, response: ResponseInfo) -> Part:
    outputs = {name: array.copy() for name, array in item.piece.tensors.items()}
    errors, cursor = dict(item.piece.errors), str(Cursor(item.stop, item.stamp))
    fields = {"errors": errors, "cursor": cursor, "attempt": item.attempt, **response._asdict()}
    return Part(outputs=outputs, **fields)
