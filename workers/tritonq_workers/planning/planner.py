"""Turns a task's jobs into the kind of chunks that their model takes."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from tritonq.core.codec import Block, SequenceId, Unreadable, decode_index
from tritonq.core.options import InferenceOptions
from tritonq.core.record import Span
from tritonq.core.tensors import DTYPES, Array
from tritonq.core.text import uneven_rows
from tritonq_workers.planning import classes, validation
from tritonq_workers.planning.chunks import Chunk, ChunkKind, ClaimedJob, Segment, pack_rows, row_shapes
from tritonq_workers.planning.order import running_order, uniform_runs
from tritonq_workers.planning.padding import Padding
from tritonq_workers.planning.shared import repeated, shared_rows, shared_whole
from tritonq_workers.planning.spec import PROMPT, ModelSpec, TensorSpec
from tritonq_workers.planning.validation import JobRejected, convert, match_inputs, shape_rows, shape_whole
from tritonq_workers.settings import ModelSettings

T = TypeVar("T")
_LARGEST_REQUEST = 2**31 - 2**20
ReadInput = Callable[[str, int | str], bytes | memoryview | None]
"""Returns a field of the stored input of the job with this id: a block by its number, or the index."""


class BlockMissing(JobRejected):
    """Redis does not have an input block. That is in order if its rows are committed."""


@dataclass
class Planner:
    spec: ModelSpec
    options: InferenceOptions
    settings: ModelSettings
    by_length: bool
    read: ReadInput
    may_share: Callable[[], bool] = lambda: False
    """Returns whether rows of several jobs may go in one chunk. That can change while the task runs."""
    padding: Padding | None = None
    burst_size: int = 1

    def __post_init__(self) -> None:
        spec, asked = self.spec, self.options.batch_size
        limits = [spec.max_batch_size, asked, self.settings.batch_size, int(spec.one_row_requests)]
        self.chunk_rows = min(filter(None, limits), default=1)
        if spec.sequence_slots:
            self.kind = ChunkKind.SEQUENCE
        elif spec.decoupled:
            self.kind, self.chunk_rows = ChunkKind.DECOUPLED, 1
        else:
            self.kind = ChunkKind.BATCH if any(limits) else ChunkKind.WHOLE
        self._axis_0_is_rows = self.kind is ChunkKind.BATCH and not spec.max_batch_size
        """The model has no batch axis, but the job has declared the first of its dims as rows."""
        self._last: tuple[ClaimedJob, int, Block, Array | None] | None = None
        self._valid_forms: dict[object, list[str]] = {}
        """The forms of small inputs that needed no conversion, with the model's names for their tensors."""
        self.split_by_shape = 0
        """How many chunks were left short, and were followed by one with rows of another shape."""

    def chunks(
        self, jobs: Sequence[ClaimedJob], reject: Callable[[ClaimedJob, JobRejected], None]
    ) -> Iterator[Chunk]:
        """Yields a task's chunks, reading blocks as it goes. A rejected job does not stop the others."""
        if self.kind is not ChunkKind.BATCH or not self.spec.max_batch_size:
            return _from_each(jobs, self.chunks_in, reject)
        if self.padding or (self.by_length and self.spec.takes_text):
            jobs = sorted(jobs, key=lambda job: job.row_bytes)
        return self._batches(iter(jobs), reject)

    def chunks_in(self, job: ClaimedJob, span: Span) -> Iterator[Chunk]:
        if job.whole is None:
            job.whole = self.kind is ChunkKind.WHOLE or self._fits_whole(job)
        if job.whole:
            yield self._whole(job)
        elif self.kind is ChunkKind.BATCH:
            yield from self._pack(self._segments(job, span))
        elif self.kind is ChunkKind.SEQUENCE:
            yield from self._sequences(job, span)
        else:
            for segment in self._segments(job, span):
                yield from (Chunk(self.kind, [segment.cut(at, at + 1)]) for at in range(segment.size))

    def typical_chunk_rows(self, job: ClaimedJob) -> int | None:
        """Returns None if the job cannot be cut into slices."""
        if self.kind is ChunkKind.SEQUENCE:
            return -(-job.record.rows // job.record.sequences) if job.record.sequences else None
        fit = int(self.settings.max_chunk_bytes / max(job.row_bytes, 1))
        return None if job.whole else max(1, min(self.chunk_rows, fit))

    def empty_outputs(self) -> dict[str, Array]:
        """Returns zero rows of each requested output, with 0 for a dimension that varies."""
        skip = self._axis_0_is_rows
        return {
            name: np.empty([0, *(max(0, dim) for dim in each.dims[skip:])], DTYPES[each.datatype])
            for name, each in self.spec.outputs.items()
            if name in (self.options.outputs or self.spec.outputs)
        } | {
            name: classes.no_classes(self.spec.outputs[name], n)
            for name, n in self.options.class_count.items()
        }

    def _batches(
        self, jobs: Iterator[ClaimedJob], reject: Callable[[ClaimedJob, JobRejected], None]
    ) -> Iterator[Chunk]:
        for job in jobs:
            together = [job, *jobs] if self.may_share() else [job]
            segments: Iterable[Segment] = _from_each(together, self._segments, reject)
            if self.padding and len(together) > 1:  # A shared task is small enough to read whole.
                segments = sorted(segments, key=self.padding.length)
            for chunk in self._pack(segments):
                yield from [chunk] if self.may_share() else chunk.by_job()

    def _pack(self, segments: Iterable[Segment]) -> Iterator[Chunk]:
        most_bytes = self.settings.max_chunk_bytes
        if padding := self.padding:
            chunks = pack_rows(segments, self.chunk_rows, most_bytes, padding.shapes)
            return padding.within(chunks, most_bytes)
        return self._counting_splits(
            pack_rows(segments, self.chunk_rows, most_bytes, burst_size=self.burst_size)
        )

    def _counting_splits(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        short = None
        for chunk in chunks:
            self.split_by_shape += short is not None and row_shapes(short) != row_shapes(chunk.segments[0])
            short = chunk.segments[0] if chunk.size < self.chunk_rows else None
            yield chunk

    def _segments(self, job: ClaimedJob, span: Span) -> Iterable[Segment]:
        if job.small_input and span == (0, job.record.rows):
            block, order = self._block(job, 0)
            if order is None and (names := self._valid_forms.get(_form(block))):
                return [Segment(job, *span, dict(zip(names, block.tensors.values(), strict=True)))]  # type: ignore[arg-type]
        return self._validated(job, span)

    def _validated(self, job: ClaimedJob, span: Span) -> Iterator[Segment]:
        self._check(job)
        if job.record.lengths:
            lengths = uneven_rows(job.record.lengths)
            raise JobRejected(
                f"model {self.spec.shown_name!r} expects as many rows in each input, but {lengths}"
            )
        for number, first, begin, end in self._blocks_in(job, span):
            block, order = self._block(job, number)
            inputs = match_inputs(block.tensors, self.spec, self.options.shared)
            if self.options.shared and job.shared is None:
                job.shared = shared_rows(self._stored_shared(job), self.spec, self._shape)
            numbers = block.rows if order is None else order + first
            for start, stop, tensors in uniform_runs(block.tensors, order, begin, end):
                rows = None if numbers is None else numbers[start:stop]
                named = range(first + start, first + stop) if rows is None else rows
                converted = {
                    wanted.name: convert(self._shape(tensors[name], wanted, named[0]), wanted, named)
                    for name, wanted in inputs.items()
                }
                unchanged = all(converted[wanted.name] is tensors[name] for name, wanted in inputs.items())
                if job.shared:
                    converted |= {name: repeated(row, stop - start) for name, row in job.shared.items()}
                elif unchanged and job.small_input and (form := _form(block)):
                    self._valid_forms[form] = list(converted)
                yield Segment(job, first + start, first + stop, converted, rows)

    def _stored_shared(self, job: ClaimedJob) -> dict[str, Array]:
        return self._block(job, 0)[0].shared or {}

    def _shape(self, array: Array, wanted: TensorSpec, first_row: int) -> Array:
        if self.kind is not ChunkKind.BATCH or self.spec.max_batch_size:
            return shape_rows(array, wanted, first_row)
        if array.ndim <= len(wanted.dims):
            return shape_rows(array, replace(wanted, dims=wanted.dims[1:]), first_row)
        self._axis_0_is_rows = False  # Each row has all of the model's dims.
        rows = shape_rows(array, wanted, first_row)
        if self.chunk_rows > 1:
            raise JobRejected(
                f"each row of input {wanted.name!r} is all that one request to model {self.spec.name!r} "
                "holds (max_batch_size 0): pass batch_size=1"
            )
        return rows

    def _fits_whole(self, job: ClaimedJob) -> bool:
        """A decoupled model with no batch axis gets its input whole if it can, as does a single prompt."""
        spec, has_batch_size = self.spec, self.options.batch_size or self.settings.batch_size
        if spec.max_batch_size or has_batch_size or self.kind is ChunkKind.SEQUENCE:
            return False
        if spec.one_row_requests and (job.record.lengths or {}).get(PROMPT, job.record.rows) > 1:
            return False
        if job.record.lengths:
            return True
        tensors = self._block(job, bisect_right(self._starts(job), job.spans[0][0]) - 1)[0].tensors
        return all(
            not isinstance(column := tensors[name], list)
            and wanted.fits((job.record.rows, *column.shape[1:]))
            for name, wanted in match_inputs(tensors, self.spec, self.options.shared).items()
        )

    def _whole(self, job: ClaimedJob) -> Chunk:
        self._check(job)
        if job.record.input_bytes > _LARGEST_REQUEST:
            raise JobRejected("the input is over gRPC's 2 GiB: pass batch_size, if axis 0 is rows")
        blocks = [self._block(job, number)[0].tensors for number in range(len(self._starts(job)) - 1)]
        tensors = {}
        for name, wanted in match_inputs(blocks[0], self.spec, self.options.shared).items():
            if isinstance(blocks[0][name], list):
                raise JobRejected(
                    f"input {wanted.name!r} has rows of different shapes, but model {self.spec.name!r} gets "
                    "its input whole (max_batch_size 0): pass batch_size, if axis 0 is rows"
                )
            array = shape_whole(np.concatenate([block[name] for block in blocks]), wanted)
            tensors[wanted.name] = convert(array, wanted, range(len(array)))
        if self.options.shared:
            tensors |= shared_whole(self._stored_shared(job), self.spec, job.record.rows)
        return Chunk(ChunkKind.WHOLE, [Segment(job, 0, job.record.rows, tensors)])

    def _sequences(self, job: ClaimedJob, span: Span) -> Iterator[Chunk]:
        if not job.record.sequences:
            yield Chunk(ChunkKind.SEQUENCE, list(self._segments(job, (0, job.record.rows))))
            return
        for number, *_ in self._blocks_in(job, span):
            for sequence_id, start, stop in self._block(job, number)[0].sequences:
                if span[0] <= start < span[1]:
                    kept = self._checked_sequence_id(sequence_id) if self.options.keep_sequence_ids else None
                    yield Chunk(ChunkKind.SEQUENCE, list(self._segments(job, (start, stop))), kept)

    def _checked_sequence_id(self, sequence_id: SequenceId) -> SequenceId:
        wanted = self.spec.sequence_id_type
        if wanted == "BYTES":
            fits = isinstance(sequence_id, str)
        else:
            fits = wanted is None or (
                isinstance(sequence_id, int) and sequence_id <= np.iinfo(DTYPES[wanted]).max
            )
        if not fits:
            expects = "str" if wanted == "BYTES" else f"{wanted} int"
            raise JobRejected(
                f"sequence id {sequence_id!r} cannot be kept: model {self.spec.name!r} expects {expects} ids"
            )
        return sequence_id

    def _check(self, job: ClaimedJob) -> None:
        validation.check_outputs(self.options.outputs, self.spec)
        classes.check_classes(self.options, self.spec, self.chunk_rows if self.kind is ChunkKind.BATCH else 1)
        if job.record.sequences and self.kind is not ChunkKind.SEQUENCE:
            raise JobRejected(f"model {self.spec.name!r} is not stateful, so it takes no sequence_ids")
        if self.kind is ChunkKind.SEQUENCE and self.spec.decoupled:
            raise JobRejected(
                f"model {self.spec.name!r} is both stateful and decoupled, which tritonq cannot serve"
            )

    def _blocks_in(self, job: ClaimedJob, span: Span) -> Iterator[tuple[int, int, int, int]]:
        """Yields each block that a span touches: its number, its first position, and the span within it."""
        starts = self._starts(job)
        for number in range(bisect_right(starts, span[0]) - 1, bisect_right(starts, span[1] - 1)):
            first = starts[number]
            yield number, first, max(span[0], first) - first, min(span[1], starts[number + 1]) - first

    def _starts(self, job: ClaimedJob) -> Sequence[int]:
        if not job.block_starts:
            job.block_starts = (
                (0, job.record.rows) if job.record.blocks == 1 else decode_index(self._field(job, "index"))
            )
        return job.block_starts

    def _block(self, job: ClaimedJob, number: int) -> tuple[Block, Array | None]:
        """Returns a block and the order in which its rows run. The last one read is cached."""
        if self._last and self._last[:2] == (job, number):
            return self._last[2:]
        try:
            block = Block.decode(self._field(job, number))
        except Unreadable as why:
            raise JobRejected(
                f"input block {number} is damaged ({why}): submit the job again", "data_lost"
            ) from None
        if block.matrix:
            validation.join_matrix(block, self.spec, self.options.shared, self._starts(job)[number])
        reorder = self.kind is ChunkKind.BATCH and job.record.rows > 1 and not job.record.lengths
        order = running_order(block.tensors, by_length=self.by_length) if reorder else None
        self._last = (job, number, block, order)
        return block, order

    def _field(self, job: ClaimedJob, field: int | str) -> bytes | memoryview:
        if (data := (field == 0 and job.small_input) or self.read(job.record.id, field)) is None:
            raise BlockMissing(
                f"input block {field} is missing from Redis: submit the job again, and see that Redis "
                "evicts no keys",
                "data_lost",
            )
        return data


def _form(block: Block) -> object:
    """Returns the names, types and shapes of a block's tensors, or None if any has ragged rows."""
    form = [(name, a.dtype, a.shape) for name, a in block.tensors.items() if not isinstance(a, list)]
    return tuple(form) if len(form) == len(block.tensors) else None


def _from_each(
    jobs: Iterable[ClaimedJob],
    make: Callable[[ClaimedJob, Span], Iterable[T]],
    reject: Callable[[ClaimedJob, JobRejected], None],
) -> Iterator[T]:
    for job in jobs:
        try:
            for made in (each for span in job.spans for each in make(job, span)):
                if not job.wanted:
                    break
                yield made
        except JobRejected as error:
            reject(job, error)
