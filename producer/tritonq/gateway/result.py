"""Turns a job's stored pieces into an Open Inference Protocol response.

The binary form needs every size before the first byte, and both forms want one output after another,
while pieces hold some rows of all of them. So each output goes to a spool first. That also lets a failure
have its own status, and frees a slow download from the job's expiry.
"""

from __future__ import annotations

from array import array as int_array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tritonq.core.codec import Piece
from tritonq.core.status import model_version
from tritonq.core.tensors import Array, to_raw
from tritonq.gateway import values
from tritonq.gateway.errors import invalid
from tritonq.gateway.outputs import Output
from tritonq.gateway.spool import Content, Spool, joined, listed
from tritonq.store.jobs import Record
from tritonq.store.scripts import drop_none


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """Which rows a caller wants, and in what form."""

    start: int = 0
    stop: int | None = None
    partial: bool = False
    binary: bool = False
    outputs: Mapping[str, bool] = field(default_factory=dict)
    """The outputs named in the request, in its order, and whether each is binary."""
    quote_int64: bool = False
    id: str | None = None


class Encoded(NamedTuple):
    body: Content
    json_size: int | None
    """None if it is all JSON."""


class ResultWriter:
    def __init__(self, record: Record, wanted: Wanted) -> None:
        self._record, self._wanted = record, wanted
        self._stop = min(record["rows"], record["rows"] if wanted.stop is None else wanted.stop)
        self._start = min(wanted.start, self._stop)
        self._rows_owed = self._stop - self._start
        self._done = int_array("q")
        """The start and stop of each run of rows that has an answer or an error."""
        self._outputs: dict[str, Output] = {}
        self._errors, self._responses, self._response_data = Spool(), Spool(), Spool()
        self._decoupled = False

    @property
    def complete(self) -> bool:
        return self._rows_owed == 0

    def add(self, before: int, after: int, piece: Piece, attempt: int) -> None:
        if piece.whole and (self._start, self._stop) != (0, self._record["rows"]):
            raise invalid("the model took its input whole, so its outputs have no rows: drop start and stop")
        for row, message in piece.errors:
            if self._start <= row < self._stop:
                self._errors.write(b"," + values.dumps({"row": row, "error": message}))
        if piece.response:
            self._add_response(piece, attempt)
            return
        outputs = [(self._output(name, tensor), tensor) for name, tensor in piece.tensors.items()]
        for row, offset, count in self._runs(before, after, piece.rows):
            self._mark_done(row, row + count)
            for output, tensor in () if piece.errors else outputs:
                if piece.whole:
                    output.add_whole(tensor)
                else:
                    output.add(row, tensor[offset : offset + count])

    def finish(self, record: Record) -> Encoded:
        """`record` is the latest read, since a running job may have pinned its version meanwhile."""
        names = [name for name in self._wanted.outputs or self._outputs if name in self._outputs]
        outputs = [self._outputs[name].finish(self._start, self._stop) for name in names]
        about = {"job_id": record["id"], "state": record["state"], "start": self._start, "stop": self._stop}
        head = drop_none(
            id=self._wanted.id,
            model_name=record["model"],
            model_version=model_version(record),
            parameters=about | {"rows_total": record["rows"]},
        )
        parts: list[Content] = [values.dumps(head)[:-1]]
        parts += [b',"outputs":', listed(joined(*(part for each, _ in outputs for part in (b",", each))))]
        if self._decoupled:
            parts += [b',"responses":', listed(self._responses.all())]
        if self._errors.size:
            parts += [b',"row_errors":', listed(self._errors.all())]
        if self._wanted.partial:
            parts += [b',"missing_rows":', values.dumps(self._missing())]
        text = joined(*parts, b"}")
        binary = any(self._wanted.outputs.values()) if self._wanted.outputs else self._wanted.binary
        body = joined(text, *(data for _, data in outputs), self._response_data.all())
        return Encoded(body, len(text) if binary else None)

    def _is_binary(self, name: str) -> bool:
        return self._wanted.outputs.get(name, self._wanted.binary)

    def _output(self, name: str, form: Array) -> Output:
        if name not in self._outputs:
            quote = self._wanted.quote_int64
            self._outputs[name] = Output(name, form, binary=self._is_binary(name), quote_int64=quote)
        return self._outputs[name]

    def _runs(self, before: int, after: int, rows: Array | None) -> Iterator[tuple[int, int, int]]:
        """The wanted runs of consecutive rows in a piece: the first row, its offset, and the length."""
        runs = [(before, 0, after - before)]
        if rows is not None:
            breaks = np.flatnonzero(np.diff(rows.astype(np.int64)) != 1) + 1
            runs = [(int(rows[a]), a, b - a) for a, b in pairwise([0, *breaks.tolist(), len(rows)])]
        for row, offset, count in runs:
            first, last = max(row, self._start), min(row + count, self._stop)
            if first < last:
                yield first, offset + first - row, last - first

    def _add_response(self, piece: Piece, attempt: int) -> None:
        self._decoupled = True
        start, stop = piece.response["start"], piece.response["stop"]
        if not self._start <= start < self._stop:
            return
        if piece.response["final"]:
            self._mark_done(start, stop)
        if piece.tensors:
            tensors = [self._response_tensor(name, tensor) for name, tensor in piece.tensors.items()]
            self._responses.write(b"," + response_json(piece, attempt, tensors))

    def _response_tensor(self, name: str, tensor: Array) -> bytes:
        if not self._is_binary(name):
            return values.tensor_json(name, tensor, quote_int64=self._wanted.quote_int64)
        self._response_data.write(data := to_raw(tensor))
        return values.dumps(values.describe(name, tensor) | {"parameters": {"binary_data_size": len(data)}})

    def _mark_done(self, start: int, stop: int) -> None:
        self._done.extend((start, stop))
        self._rows_owed -= stop - start

    def _missing(self) -> list[list[int]]:
        # Runs never overlap, so sorting their bounds keeps each start beside its stop.
        bounds = np.concatenate([[self._start], np.sort(self._done), [self._stop]])
        gaps = bounds.astype(np.int64).reshape(-1, 2)
        missing: list[list[int]] = gaps[gaps[:, 0] < gaps[:, 1]].tolist()
        return missing


def response_json(piece: Piece, attempt: int, tensors: list[bytes], **more: Any) -> bytes:
    """One response of a decoupled model."""
    head = {"row": piece.response["start"], "attempt": attempt, "parameters": piece.response["parameters"]}
    return b'%b,"outputs":[%b]}' % (values.dumps(head | more)[:-1], b",".join(tensors))
