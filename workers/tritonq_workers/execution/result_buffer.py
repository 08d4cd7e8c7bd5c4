"""Collects a task's answers, and commits them in pieces of about one block."""

import logging
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from tritonq.core.buffers import BufferList
from tritonq.core.codec import BLOCK_BYTES, Piece, ResponseInfo, encode_joined
from tritonq.core.record import JobSpan
from tritonq.core.settings import MIB
from tritonq.core.tensors import Array, total_size
from tritonq.store.leases import EncodedPiece, Lease, ResponsePlace
from tritonq.store.objects.store import OBJECT_BYTES, ObjectStore
from tritonq.store.payloads import SMALL_BYTES
from tritonq_workers.execution.calls import Answers, Call
from tritonq_workers.execution.offloading import offload
from tritonq_workers.execution.streams import DecoupledResponse
from tritonq_workers.planning.chunks import ChunkKind, ClaimedJob, Clock, Segment
from tritonq_workers.planning.validation import JobRejected

_log = logging.getLogger(__name__)
_HOLD_SECONDS, _HOLD_BYTES = 0.05, 3.6 * BLOCK_BYTES
_HOLD_SECONDS_FOR_OBJECTS = 0.25
_SHARE_OF_TIME_FOR_RESPONSES, _LONGEST_RESPONSE_HOLD = 0.2, 1.0
_LARGEST_PIECE = 500 * MIB  # Redis takes no string longer than 512 MiB.
_FRAMING_BYTES = 256


class _Answer(NamedTuple):
    segment: Segment
    outputs: dict[str, Array]
    size: int


class ResultBuffer:
    def __init__(
        self,
        lease: Lease,
        jobs: Sequence[ClaimedJob],
        clock: Clock,
        tasks: Sized = (),
        objects: ObjectStore | None = None,
    ) -> None:
        """`tasks` are all those that this process is running."""
        self.rows = 0
        self.failures: list[str] = []
        self._lease, self._clock, self._tasks = lease, clock, tasks
        self._jobs = {job.record.id: job for job in jobs}
        self._objects = objects if jobs[0].record.payload else None
        self._hold_seconds, self._hold_bytes = _HOLD_SECONDS, _HOLD_BYTES
        if self._objects and jobs[0].record.blocks > 1:  # Each commit is then a request to the payload store.
            self._hold_seconds, self._hold_bytes = _HOLD_SECONDS_FOR_OBJECTS, OBJECT_BYTES - BLOCK_BYTES
        self._answers: list[_Answer] = []
        self._pieces: list[EncodedPiece] = []
        self._responses: list[EncodedPiece] = []
        self._bytes = 0
        self._due_at: float | None = None
        self._responses_due_at = 0.0
        """A row's first response is stored at once. Later ones are spaced out when many rows are streaming,
        so that a commit takes several tokens, and the process has time left for new rows."""
        self._busy_since = self._busy_until = 0.0

    def seconds_until_due(self) -> float | None:
        """Returns when to commit if no more answers come, or None if there is nothing to commit."""
        if self._due_at is None:
            return None
        return max(0, (self._responses_due_at if self._responses else self._due_at) - self._clock())

    @property
    def overdue(self) -> bool:
        """Whether to commit now, even though more answers are at hand."""
        if self._due_at is None:
            return False
        due_at = max(self._due_at, self._responses_due_at)
        return self._bytes > self._hold_bytes or due_at <= self._clock()

    def add(self, call: Call, answers: Answers) -> None:
        for segment, outputs in answers:
            rows, size = segment.size, total_size(outputs)
            self._bytes += size
            self.rows += rows
            if call.whole:
                self._pieces.append(_encoded(segment, segment.stop, Piece(outputs, whole=True).encode()))
            elif rows == segment.job.record.rows and size <= BLOCK_BYTES:
                self._pieces.append(_encoded(segment, segment.stop, encode_joined([outputs], segment.rows)))
            else:
                self._answers.append(_Answer(segment, outputs, size))
        self._note_time(call.as_sent)

    def add_response(self, response: DecoupledResponse) -> None:
        call, outputs, parameters, final = response
        self._add_response(call, Piece(outputs), parameters, final=final)

    def skip(self, call: Call, errors: Mapping[int, str], empty_outputs: Mapping[str, Array]) -> None:
        """Commits the rows of a failed call as errors."""
        if call.chunk.kind is ChunkKind.DECOUPLED:
            piece = Piece({}, errors=list(errors.items()))
            self._add_response(call, piece, {}, final=True)
        else:
            for segment in call.chunk.segments:
                own_errors = [(row, errors[row]) for row in segment.row_numbers]
                piece = Piece(empty_outputs, segment.rows, own_errors)
                self._pieces.append(_encoded(segment, segment.stop, piece.encode(), segment.size))
                self.rows += segment.size
        call.chunk.job.rows_failed += len(errors)
        self._note_time(call)

    def fail(self, jobs: Sequence[ClaimedJob], code: str, message: str, row: int | None = None) -> None:
        """Fails jobs, after committing the rows that they have."""
        self.commit()
        runs = {job.record.id: job.record.run for job in jobs if job.wanted}
        # A deleted job and an abandoned upload lack their input too, and that is no failure.
        if runs and self._lease.fail(runs, code, message, row):
            self.failures.append(f"{code}: {message}")
            _log.warning("failed with %s: %s", code, message, extra={"jobs": list(runs)})
        for job in jobs:
            job.ended = True

    def reject(self, job: ClaimedJob, error: JobRejected) -> None:
        self.fail([job], error.code, str(error), error.row)

    def commit(self) -> None:
        if self._due_at is None:
            return
        pieces, responses = [*self._pieces, *_pieces_of(self._answers)], self._responses
        busy_ms = round(1000 * (self._busy_until - self._busy_since))
        self._answers, self._pieces, self._responses, self._bytes, self._due_at = [], [], [], 0, None
        started_at = self._clock()
        unwritten = offload(self._objects, self._jobs, [*pieces, *responses]) if self._objects else None
        oversized = {each.span.job for each in (*pieces, *responses) if len(each.data) > _LARGEST_PIECE}
        left_out = oversized | unwritten.jobs if unwritten else oversized
        for store, encoded in ((self._lease.commit, pieces), (self._lease.append, responses)):
            if encoded := [each for each in encoded if each.span.job not in left_out]:
                for job_id in store(encoded, busy_ms):
                    self._jobs[job_id].ended = True
        if responses:
            hold = (self._clock() - started_at) * len(self._tasks) / _SHARE_OF_TIME_FOR_RESPONSES
            self._responses_due_at = self._clock() + min(hold, _LONGEST_RESPONSE_HOLD)
        if unwritten:
            self.fail([self._jobs[job_id] for job_id in unwritten.jobs], unwritten.code, unwritten.message)
        elif oversized:
            message = f"one output is over the {_LARGEST_PIECE:,} bytes that Redis can store in one piece"
            self.fail([self._jobs[job_id] for job_id in oversized], "store_full", message)

    def _add_response(self, call: Call, piece: Piece, parameters: dict[str, Any], *, final: bool) -> None:
        (segment,) = call.chunk.segments
        piece.whole = call.whole
        piece.response = ResponseInfo(segment.start, segment.stop, final, parameters)
        encoded = _encoded(segment, segment.stop, piece.encode(), len(piece.errors))
        encoded.response = ResponsePlace(f"{self._lease.token}:{call.sent_at}", call.responses_stored, final)
        if not call.responses_stored:
            self._responses_due_at = 0
        call.responses_stored += 1
        self._bytes += len(encoded.data)
        self._responses.append(encoded)
        self.rows += segment.size if final else 0
        self._note_time(call)

    def _note_time(self, call: Call) -> None:
        if self._due_at is None:
            self._due_at, self._busy_since = self._clock() + self._hold_seconds, call.sent_at
        self._busy_since = min(self._busy_since, call.sent_at)
        self._busy_until = max(self._busy_until, call.heard_at)


def _pieces_of(answers: list[_Answer]) -> Iterator[EncodedPiece]:
    """Joins adjacent answers that have the same types and shapes, and cuts those larger than a block."""
    adjacent: list[_Answer] = []
    size = 0
    for uncut in sorted(answers, key=lambda answer: (answer.segment.job.record.id, answer.segment.start)):
        for answer in _cut(uncut) if uncut.size > BLOCK_BYTES else (uncut,):
            if adjacent and (size + answer.size > BLOCK_BYTES or not _continues(adjacent[-1], answer)):
                yield _joined(adjacent)
                adjacent, size = [], 0
            adjacent.append(answer)
            size += answer.size
    if adjacent:
        yield _joined(adjacent)


def _cut(answer: _Answer) -> Iterator[_Answer]:
    segment, outputs, size = answer
    step = max(1, BLOCK_BYTES * segment.size // size)
    for begin in range(0, segment.size, step):
        end = min(begin + step, segment.size)
        part = {name: array[begin:end] for name, array in outputs.items()}
        yield _Answer(segment.cut(begin, end), part, size * (end - begin) // segment.size)


def _continues(last: _Answer, following: _Answer) -> bool:
    touches = last.segment.job is following.segment.job and last.segment.stop == following.segment.start
    return touches and _forms(last) == _forms(following)


def _forms(answer: _Answer) -> dict[str, object]:
    return {name: (array.dtype, array.shape[1:]) for name, array in answer.outputs.items()}


def _joined(answers: list[_Answer]) -> EncodedPiece:
    segments, outputs, sizes = zip(*answers, strict=True)
    rows = segments[0].rows
    if len(segments) == 1 and sizes[0] > SMALL_BYTES:
        return _encoded(segments[0], segments[0].stop, BufferList(Piece(outputs[0], rows).buffers()))
    if len(segments) > 1 and any(segment.rows is not None for segment in segments):
        rows = np.concatenate([segment.row_numbers for segment in segments])
    return _encoded(segments[0], segments[-1].stop, encode_joined(outputs, rows))


def _encoded(first: Segment, stop: int, data: bytes | BufferList, failed: int = 0) -> EncodedPiece:
    record, start, starts = first.job.record, first.start, first.job.block_starts
    blocks = []
    if record.blocks > 1:
        numbers = range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1))
        # The first block holds the shared inputs, so it is kept until the job ends.
        blocks = [(n, starts[n], starts[n + 1]) for n in numbers if n or not first.job.shared]
    grows = len(data) > 1.1 * first.job.row_bytes * (stop - start) + _FRAMING_BYTES
    span = JobSpan(record.id, record.run, start, stop)
    return EncodedPiece(span, data, blocks, failed, stop - start == record.rows, grows)
