"""Gathers a task's answers, and commits them in pieces of about a block."""

from __future__ import annotations

import logging
import time
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tritonq.core.codec import BLOCK_BYTES, Piece, encode_joined
from tritonq.core.settings import MIB
from tritonq.core.tensors import Array, size_of
from tritonq.store.leases import Finished, Lease, Member
from tritonq_workers.execution.calls import Answers, Call
from tritonq_workers.execution.streams import Response
from tritonq_workers.planning.chunks import Chunk, Job, Kind, Segment
from tritonq_workers.planning.conform import Refusal

_log = logging.getLogger(__name__)
_HOLD_SECONDS, _HOLD_BYTES = 0.05, 3.6 * BLOCK_BYTES
_LARGEST_PIECE = 500 * MIB  # Redis takes no longer string than 512 MiB.
_FRAMING_BYTES = 256
_Answer = tuple[Segment, dict[str, Array], int]


class Ledger:
    def __init__(self, lease: Lease, jobs: Sequence[Job]) -> None:
        self.rows = 0
        """How many it has been given."""
        self.failures: list[str] = []
        self._lease = lease
        self._jobs = {job.id: job for job in jobs}
        self._answers: list[_Answer] = []
        self._pieces: list[Finished] = []
        self._responses: list[Finished] = []
        self._bytes = 0
        self._held_since = self._busy_since = self._busy_until = 0.0

    def seconds_until_due(self) -> float | None:
        if not self._held_since:
            return None
        if self._responses or self.overdue:
            return 0
        return max(0, self._held_since + _HOLD_SECONDS - time.monotonic())

    @property
    def overdue(self) -> bool:
        """Whether it should commit even though more answers are at hand."""
        return self._bytes > _HOLD_BYTES or 0 < self._held_since <= time.monotonic() - _HOLD_SECONDS

    def add(self, call: Call, answers: Answers) -> None:
        for segment, outputs in answers:
            size = sum(map(size_of, outputs.values()))
            self._bytes += size
            self.rows += segment.size
            if call.chunk.kind is Kind.WHOLE:
                self._pieces.append(_finished(segment, segment.stop, Piece(outputs, whole=True).encode()))
            elif segment.size == segment.job.rows and size <= BLOCK_BYTES:
                self._pieces.append(_finished(segment, segment.stop, encode_joined([outputs], segment.rows)))
            else:
                self._answers.append((segment, outputs, size))
        self._hold(call.sent_at, call.heard_at)

    def add_response(self, response: Response) -> None:
        call = response.call
        place = {"call": f"{self._lease.token}:{call.sent_at}", "index": response.index}
        self._respond(call.chunk, Piece(response.outputs), response.parameters, place, final=response.final)
        self._hold(call.sent_at, call.heard_at)

    def skip(self, call: Call, errors: Mapping[int, str], empty_outputs: Mapping[str, Array]) -> None:
        """Commits the rows of a failed call as errors."""
        if call.chunk.kind is Kind.ROW:
            place = {"call": f"{self._lease.token}:{call.sent_at}", "index": 2**31}
            self._respond(call.chunk, Piece({}, errors=list(errors.items())), {}, place, final=True)
        else:
            for segment in call.chunk.segments:
                piece = Piece(
                    empty_outputs, segment.rows, [(row, errors[row]) for row in segment.row_numbers]
                )
                self._pieces.append(_finished(segment, segment.stop, piece.encode(), segment.size))
                self.rows += segment.size
        call.chunk.segments[0].job.rows_failed += len(errors)
        self._hold(call.sent_at, call.heard_at)

    def fail(self, jobs: Sequence[Job], code: str, message: str) -> None:
        """Ends jobs, after committing what they have."""
        self.commit()
        if jobs := [job for job in jobs if job.wanted]:
            self._lease.fail([(job.id, job.run) for job in jobs], code, message)
            self.failures.append(f"{code}: {message}")
            _log.warning("failed with %s: %s", code, message, extra={"jobs": [job.id for job in jobs]})
        for job in jobs:
            job.ended = True

    def refuse(self, job: Job, refusal: Refusal) -> None:
        self.fail([job], refusal.code, str(refusal))

    def commit(self) -> None:
        if not self._held_since:
            return
        pieces, responses = [*self._pieces, *_pieces_of(self._answers)], self._responses
        busy_ms = round(1000 * (self._busy_until - self._busy_since))
        self._answers, self._pieces, self._responses, self._bytes, self._held_since = [], [], [], 0, 0.0
        oversized = {each.member.job for each in (*pieces, *responses) if len(each.data) > _LARGEST_PIECE}
        for store, finished in ((self._lease.commit, pieces), (self._lease.append, responses)):
            if finished := [each for each in finished if each.member.job not in oversized]:
                for job_id in store(finished, busy_ms):
                    self._jobs[job_id].ended = True
        if oversized:
            message = f"one output is over the {_LARGEST_PIECE:,} bytes that Redis can store in one piece"
            self.fail([self._jobs[job_id] for job_id in oversized], "store_full", message)

    def _respond(
        self,
        chunk: Chunk,
        piece: Piece,
        parameters: Mapping[str, object],
        place: Mapping[str, object],
        *,
        final: bool,
    ) -> None:
        (segment,) = chunk.segments
        piece.whole = chunk.kind is Kind.WHOLE
        piece.response = {
            "start": segment.start,
            "stop": segment.stop,
            "final": final,
            "parameters": parameters,
        }
        finished = _finished(segment, segment.stop, piece.encode(), len(piece.errors))
        finished.response = {**place, "final": final}
        self._responses.append(finished)
        self.rows += segment.size if final else 0

    def _hold(self, sent_at: float, heard_at: float) -> None:
        if not self._held_since:
            self._held_since, self._busy_since = time.monotonic(), sent_at
        self._busy_since, self._busy_until = min(self._busy_since, sent_at), max(self._busy_until, heard_at)


def _pieces_of(answers: list[_Answer]) -> Iterator[Finished]:
    """Joins neighbouring answers of the same form, and cuts those that are larger than a block."""
    run: list[_Answer] = []
    size = 0
    for whole in sorted(answers, key=lambda answer: (answer[0].job.id, answer[0].start)):
        for answer in _cut(whole) if whole[2] > BLOCK_BYTES else (whole,):
            if run and (size + answer[2] > BLOCK_BYTES or not _continues(run[-1], answer)):
                yield _joined(run)
                run, size = [], 0
            run.append(answer)
            size += answer[2]
    if run:
        yield _joined(run)


def _cut(answer: _Answer) -> Iterator[_Answer]:
    segment, outputs, size = answer
    step = max(1, BLOCK_BYTES * segment.size // size)
    for begin in range(0, segment.size, step):
        end = min(begin + step, segment.size)
        part = {name: array[begin:end] for name, array in outputs.items()}
        yield segment.cut(begin, end), part, size * (end - begin) // segment.size


def _continues(last: _Answer, following: _Answer) -> bool:
    same_job = last[0].job is following[0].job
    return same_job and last[0].stop == following[0].start and _form(last[1]) == _form(following[1])


def _form(outputs: dict[str, Array]) -> dict[str, object]:
    return {name: (array.dtype, array.shape[1:]) for name, array in outputs.items()}


def _joined(run: list[_Answer]) -> Finished:
    first = run[0][0]
    rows = first.rows
    if len(run) > 1 and any(segment.rows is not None for segment, _, _ in run):
        rows = np.concatenate([segment.row_numbers for segment, _, _ in run])
    return _finished(first, run[-1][0].stop, encode_joined([outputs for _, outputs, _ in run], rows))


def _finished(first: Segment, stop: int, data: bytes, failed: int = 0) -> Finished:
    job, start, starts = first.job, first.start, first.job.starts
    blocks = []
    if job.blocks > 1:
        numbers = range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1))
        blocks = [(number, starts[number], starts[number + 1]) for number in numbers]
    grows = len(data) > 1.1 * job.bytes * (stop - start) / job.rows + _FRAMING_BYTES
    return Finished(
        Member(job.id, job.run, start, stop), data, blocks, failed, stop - start == job.rows, grows
    )
