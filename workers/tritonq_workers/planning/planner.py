"""Decides what kind of chunk a job makes for a model, and makes them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from tritonq.core.codec import Block, Label, Unreadable, decode_index
from tritonq.core.layout import KnownLayouts
from tritonq.core.options import Request
from tritonq.core.tensors import DTYPES, Array
from tritonq_workers.planning.chunks import Chunk, Job, Kind, Segment, Span, pack_rows
from tritonq_workers.planning.conform import (
    Refusal,
    check_outputs,
    convert,
    match_inputs,
    shape_rows,
    shape_whole,
)
from tritonq_workers.planning.order import running_order, uniform_runs
from tritonq_workers.planning.spec import ModelSpec, TensorSpec
from tritonq_workers.settings import ModelSettings

T = TypeVar("T")
_LARGEST_REQUEST = 2**31 - 2**20
ReadInput = Callable[[Job, int | str], bytes | None]
"""Gives a field of a job's stored input: a block by its number, or the index."""


@dataclass
class Planner:
    spec: ModelSpec
    request: Request
    settings: ModelSettings
    by_length: bool
    read: ReadInput

    def __post_init__(self) -> None:
        spec, asked = self.spec, self.request.batch_size
        limits = [spec.max_batch_size, asked, self.settings.batch_size]
        self.chunk_rows = min(filter(None, limits), default=1)
        if spec.sequence_slots:
            self.kind = Kind.SEQUENCE
        elif spec.decoupled:
            self.kind, self.chunk_rows = Kind.ROW, 1
        else:
            self.kind = Kind.ROWS if any(limits) else Kind.WHOLE
        self._last: tuple[Job, int, Block, Array | None] | None = None
        self._fit_as_stored = KnownLayouts()
        """Small inputs that went to the model as they were. Others like them need no checking."""

    def chunks(self, jobs: Sequence[Job], refuse: Callable[[Job, Refusal], None]) -> Iterator[Chunk]:
        """All that a task owes, read as it is needed. A job that is refused does not stop the others."""
        # Rows of several jobs share a chunk only where the model itself says that axis 0 is a batch.
        if self.kind is not Kind.ROWS or not self.spec.max_batch_size:
            return _from_each(jobs, self.chunks_in, refuse)
        if self.by_length and any(each.datatype == "BYTES" for each in self.spec.inputs.values()):
            jobs = sorted(jobs, key=lambda job: job.bytes / job.rows)
        return self._pack(_from_each(jobs, self._segments, refuse))

    def chunks_in(self, job: Job, span: Span) -> Iterator[Chunk]:
        if job.whole is None:
            job.whole = self.kind is Kind.WHOLE or (self.kind is Kind.ROW and self._fits_whole(job))
        if self.kind is Kind.ROWS:
            yield from self._pack(self._segments(job, span))
        elif self.kind is Kind.SEQUENCE:
            yield from self._sequences(job, span)
        elif job.whole:
            yield self._whole(job)
        else:
            for segment in self._segments(job, span):
                yield from (Chunk(Kind.ROW, [row]) for row in Chunk(Kind.ROWS, [segment]).single_rows())

    def unit_rows(self, job: Job) -> int | None:
        """The rows of a typical chunk, or None if the job cannot be dealt out in slices."""
        if self.kind is Kind.SEQUENCE:
            return -(-job.rows // job.sequences) if job.sequences else None
        return None if job.whole else self.chunk_rows

    def empty_outputs(self) -> dict[str, Array]:
        """Zero rows of each output that is asked for, with 0 for a size that varies."""
        skip = self.kind is Kind.ROWS and not self.spec.max_batch_size
        return {
            name: np.empty([0, *(max(0, dim) for dim in each.dims[skip:])], DTYPES[each.datatype])
            for name, each in self.spec.outputs.items()
            if name in (self.request.outputs or self.spec.outputs)
        }

    def _pack(self, segments: Iterable[Segment]) -> Iterator[Chunk]:
        return pack_rows(segments, self.chunk_rows, self.settings.max_chunk_bytes)

    def _segments(self, job: Job, span: Span) -> Iterable[Segment]:
        if (
            job.small_input
            and span == (0, job.rows)
            and (tensors := self._fit_as_stored.read(job.small_input))
        ):
            return [Segment(job, 0, job.rows, tensors)]
        return self._conformed(job, span)

    def _conformed(self, job: Job, span: Span) -> Iterator[Segment]:
        self._check(job)
        if job.lengths:
            lengths = ", ".join(f"{name!r} has {rows}" for name, rows in sorted(job.lengths.items()))
            raise Refusal(f"model {self.spec.name!r} expects as many rows in each input, but {lengths}")
        for number, first, begin, end in self._blocks_in(job, span):
            block, order = self._block(job, number)
            inputs = match_inputs(block.tensors, self.spec)
            numbers = block.rows if order is None else order + first
            for start, stop, tensors in uniform_runs(block.tensors, order, begin, end):
                rows = None if numbers is None else numbers[start:stop]
                named = range(first + start, first + stop) if rows is None else rows
                conformed = {
                    wanted.name: convert(self._shape(tensors[name], wanted, named[0]), wanted, named)
                    for name, wanted in inputs.items()
                }
                unchanged = all(conformed[wanted.name] is tensors[name] for name, wanted in inputs.items())
                if unchanged and job.small_input and (layout := block.layout()):
                    self._fit_as_stored.add(
                        layout.renamed({name: each.name for name, each in inputs.items()})
                    )
                yield Segment(job, first + start, first + stop, conformed, rows)

    def _shape(self, array: Array, wanted: TensorSpec, first_row: int) -> Array:
        if self.kind is Kind.ROWS and not self.spec.max_batch_size:
            wanted = replace(wanted, dims=wanted.dims[1:])  # The job has declared the model's axis 0 as rows.
        return shape_rows(array, wanted, first_row)

    def _fits_whole(self, job: Job) -> bool:
        """A decoupled model with no batch axis gets a request a row, if it cannot take the input whole."""
        if self.spec.max_batch_size or self.request.batch_size or self.settings.batch_size:
            return False
        if job.lengths:
            return True
        tensors = self._block(job, bisect_right(self._starts(job), job.spans[0][0]) - 1)[0].tensors
        return all(
            not isinstance(column := tensors[name], list) and wanted.fits((job.rows, *column.shape[1:]))
            for name, wanted in match_inputs(tensors, self.spec).items()
        )

    def _whole(self, job: Job) -> Chunk:
        self._check(job)
        if job.bytes > _LARGEST_REQUEST:
            raise Refusal("the input is over gRPC's 2 GiB: pass batch_size, if axis 0 is rows")
        blocks = [self._block(job, number)[0].tensors for number in range(len(self._starts(job)) - 1)]
        tensors = {}
        for name, wanted in match_inputs(blocks[0], self.spec).items():
            if isinstance(blocks[0][name], list):
                raise Refusal(
                    f"input {wanted.name!r} has rows of different shapes, but model {self.spec.name!r} gets "
                    "its input whole (max_batch_size 0): pass batch_size, if axis 0 is rows"
                )
            array = shape_whole(np.concatenate([block[name] for block in blocks]), wanted)
            tensors[wanted.name] = convert(array, wanted, range(len(array)))
        return Chunk(Kind.WHOLE, [Segment(job, 0, job.rows, tensors)])

    def _sequences(self, job: Job, span: Span) -> Iterator[Chunk]:
        if not job.sequences:
            yield Chunk(Kind.SEQUENCE, list(self._segments(job, (0, job.rows))))
            return
        for number, *_ in self._blocks_in(job, span):
            for label, start, stop in self._block(job, number)[0].sequences:
                if span[0] <= start < span[1]:
                    kept = self._checked_label(label) if self.request.keep_sequence_ids else None
                    yield Chunk(Kind.SEQUENCE, list(self._segments(job, (start, stop))), kept)

    def _checked_label(self, label: Label) -> Label:
        wanted = self.spec.label_type
        if wanted == "BYTES":
            fits = isinstance(label, str)
        else:
            fits = wanted is None or (isinstance(label, int) and label <= np.iinfo(DTYPES[wanted]).max)
        if not fits:
            expects = "str" if wanted == "BYTES" else f"{wanted} int"
            raise Refusal(
                f"sequence id {label!r} cannot be kept: model {self.spec.name!r} expects {expects} ids"
            )
        return label

    def _check(self, job: Job) -> None:
        check_outputs(self.request.outputs, self.spec)
        if job.sequences and self.kind is not Kind.SEQUENCE:
            raise Refusal(f"model {self.spec.name!r} is not stateful, so it takes no sequence_ids")
        if self.kind is Kind.SEQUENCE and self.spec.decoupled:
            raise Refusal(
                f"model {self.spec.name!r} is both stateful and decoupled, which tritonq cannot serve"
            )

    def _blocks_in(self, job: Job, span: Span) -> Iterator[tuple[int, int, int, int]]:
        """For each block that a span touches: its number, its first position, and the span within it."""
        starts = self._starts(job)
        for number in range(bisect_right(starts, span[0]) - 1, bisect_right(starts, span[1] - 1)):
            first = starts[number]
            yield number, first, max(span[0], first) - first, min(span[1], starts[number + 1]) - first

    def _starts(self, job: Job) -> Sequence[int]:
        if not job.starts:
            job.starts = (0, job.rows) if job.blocks == 1 else decode_index(self._field(job, "index"))
        return job.starts

    def _block(self, job: Job, number: int) -> tuple[Block, Array | None]:
        """A block and its running order. Only the last one is kept."""
        if self._last and self._last[:2] == (job, number):
            return self._last[2:]
        try:
            block = Block.decode(self._field(job, number))
        except Unreadable as why:
            raise Refusal(
                f"input block {number} is damaged ({why}): submit the job again", "data_lost"
            ) from None
        reorder = self.kind is Kind.ROWS and job.rows > 1
        order = running_order(block.tensors, by_length=self.by_length) if reorder else None
        self._last = (job, number, block, order)
        return block, order

    def _field(self, job: Job, field: int | str) -> bytes:
        if (data := self.read(job, field)) is None:
            raise Refusal(
                f"input block {field} is missing from Redis: submit the job again, and see that Redis "
                "evicts no keys",
                "data_lost",
            )
        return data


def _from_each(
    jobs: Iterable[Job], make: Callable[[Job, Span], Iterable[T]], refuse: Callable[[Job, Refusal], None]
) -> Iterator[T]:
    for job in jobs:
        try:
            for made in (each for span in job.spans for each in make(job, span)):
                if not job.wanted:
                    break
                yield made
        except Refusal as refusal:
            refuse(job, refusal)
