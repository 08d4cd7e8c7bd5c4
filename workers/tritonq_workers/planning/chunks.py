"""Chunks, the units that Triton gets, and how rows are packed into them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from tritonq.core.codec import SequenceId
from tritonq.core.record import JobRecord, JobSpan, Span
from tritonq.core.tensors import Array, row_sizes, total_size

Clock = Callable[[], float]
"""Returns the time in seconds, like `time.monotonic`."""
_MOST_SHAPES = 32


@dataclass(slots=True, eq=False)
class ClaimedJob:
    """A job as one task sees it: its record at the claim, and what the task has learned since."""

    record: JobRecord
    spans: Sequence[Span]
    """The positions that this task has to run."""
    deadline: float
    clock: Clock
    small_input: bytes | None = None
    """Its only block, if that came with the claim."""
    rows_failed: int = 0
    block_starts: Sequence[int] = ()
    """The first position of each block and then the number of rows, once the index has been read."""
    whole: bool | None = None
    """Whether the model gets its input whole, once that is decided."""
    sent: bool = False
    """This task has sent some of it to Triton."""
    ended: bool = False
    shared: dict[str, Array] | None = None
    """Its shared inputs, each as one row in the model's type, once they have been read."""

    @property
    def wanted(self) -> bool:
        return not self.ended and self.clock() < self.deadline

    @property
    def row_bytes(self) -> float:
        return self.record.input_bytes / self.record.rows


@dataclass(slots=True)
class Segment:
    """Consecutive positions of one job that have the same shapes, in the model's own types."""

    job: ClaimedJob
    start: int
    stop: int
    tensors: dict[str, Array]
    rows: Array | None = None
    """The row number of each position, where they differ."""

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def row_numbers(self) -> Sequence[int]:
        return range(self.start, self.stop) if self.rows is None else self.rows.tolist()

    def cut(self, begin: int, end: int) -> Segment:
        if end - begin == self.size:
            return self
        tensors = {name: array[begin:end] for name, array in self.tensors.items()}
        rows = None if self.rows is None else self.rows[begin:end]
        return Segment(self.job, self.start + begin, self.start + end, tensors, rows)


class ChunkKind(Enum):
    BATCH = auto()
    """Rows along axis 0, in one request. Only this kind can be divided."""
    WHOLE = auto()
    """A job's whole input, in one request."""
    DECOUPLED = auto()
    """One row, for a decoupled model."""
    SEQUENCE = auto()
    """One sequence, with a request for each row."""


@dataclass(slots=True)
class Chunk:
    kind: ChunkKind
    segments: Sequence[Segment]
    sequence_id: SequenceId | None = None
    """The user's own id for a sequence, if Triton is to see it."""
    batches: int = 1
    """More than one makes it a burst: full batches in one segment, which go to Triton as a request each."""
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = sum([segment.stop - segment.start for segment in self.segments])

    @property
    def job(self) -> ClaimedJob:
        """The job of the first row. Only a batch can have more than one."""
        return self.segments[0].job

    @property
    def spans(self) -> list[JobSpan]:
        return [JobSpan(s.job.record.id, s.job.record.run, s.start, s.stop) for s in self.segments]

    def by_job(self) -> list[Chunk]:
        jobs = dict.fromkeys(segment.job for segment in self.segments)
        return [replace(self, segments=[each for each in self.segments if each.job is job]) for job in jobs]

    @property
    def divisible(self) -> bool:
        return self.kind is ChunkKind.BATCH and self.size > 1

    def still_wanted(self) -> Chunk | None:
        """Returns the chunk without the rows of jobs that have ended, or None if no row is left."""
        wanted = [segment for segment in self.segments if segment.job.wanted]
        if len(wanted) == len(self.segments):
            return self
        return Chunk(self.kind, wanted, self.sequence_id) if wanted else None

    def halves(self) -> list[Chunk]:
        return list(pack_rows(self.segments, (self.size + 1) // 2, shapes_of=lambda _: None))

    def single_rows(self) -> Iterator[Segment]:
        for segment in self.segments:
            yield from (segment.cut(offset, offset + 1) for offset in range(segment.size))


@dataclass(slots=True)
class _Filling:
    """A chunk that is not full yet."""

    segments: list[Segment]
    rows: int = 0
    size: int = 0


def row_shapes(segment: Segment) -> object:
    return tuple([(name, array.shape[1:]) for name, array in segment.tensors.items()])


def pack_rows(
    segments: Iterable[Segment],
    most_rows: int,
    most_bytes: float = np.inf,
    shapes_of: Callable[[Segment], object] = row_shapes,
    burst_size: int = 1,
) -> Iterator[Chunk]:
    """Fills a chunk for each set of shapes and options. A row over the byte limit goes alone.

    Up to `burst_size` full batches that follow each other become one chunk, a burst.
    """
    filling: dict[object, _Filling] = {}
    for segment in segments:
        key = (segment.job.record.request, shapes_of(segment))
        at, end = 0, segment.size
        while at < end:
            burst = None if burst_size == 1 or key in filling else _burst(segment, at, most_rows, burst_size)
            if burst and total_size(burst.segments[0].tensors) <= burst.batches * most_bytes:
                yield burst
                at += burst.size
                continue
            chunk = filling.pop(key, None) or _Filling([])
            rows = min(end - at, most_rows - chunk.rows)
            part = segment.cut(at, at + rows)
            size = total_size(part.tensors)
            if is_full := chunk.size + size > most_bytes:
                rows = _rows_within(part, most_bytes - chunk.size) or int(not chunk.rows)
                part = part.cut(0, rows)
            if rows:
                chunk.segments.append(part)
            chunk.rows, chunk.size, at = chunk.rows + rows, chunk.size + size, at + rows
            if is_full or chunk.rows == most_rows:
                yield Chunk(ChunkKind.BATCH, chunk.segments)
            else:
                filling[key] = chunk
        # Where shapes hardly repeat, no chunk ever fills, and the whole job would pile up here.
        while len(filling) > 1 and (
            len(filling) > _MOST_SHAPES or sum(chunk.size for chunk in filling.values()) > most_bytes
        ):
            yield Chunk(ChunkKind.BATCH, filling.pop(next(iter(filling))).segments)
    yield from (Chunk(ChunkKind.BATCH, chunk.segments) for chunk in filling.values())


def _burst(segment: Segment, at: int, batch_rows: int, most_batches: int) -> Chunk | None:
    """Returns the next burst from row `at` on. Bursts are kept even: 10 batches give 5 and 5, not 8 and 2."""
    left = (segment.size - at) // batch_rows
    if left < 2:
        return None
    batches = math.ceil(left / math.ceil(left / most_batches))
    return Chunk(ChunkKind.BATCH, [segment.cut(at, at + batches * batch_rows)], batches=batches)


def _rows_within(segment: Segment, room_bytes: float) -> int:
    ends = np.cumsum(np.sum([row_sizes(array) for array in segment.tensors.values()], axis=0))
    return int(np.searchsorted(ends, room_bytes, side="right"))
