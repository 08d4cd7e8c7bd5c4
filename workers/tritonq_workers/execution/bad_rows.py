"""Finds the rows at fault in chunks that keep failing.

The task holds all of the model's permits and sends one call at a time, so whatever fails now fails by itself.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from tritonq.store.leases import Setback
from tritonq_workers.execution.calls import Call
from tritonq_workers.execution.context import Work
from tritonq_workers.execution.in_flight import Landing
from tritonq_workers.planning.chunks import Chunk, Job, Kind
from tritonq_workers.planning.conform import Refusal
from tritonq_workers.planning.pacing import backoff
from tritonq_workers.triton.failures import Cause, Failure

_HOLD_MODEL_FOR = 1.0
_STRIKES_TO_BLAME = 2
_SAMPLE_ROWS, _WITNESS_TRIES, _MOST_CRASHING_ROWS = 32, 3, 8
_PATIENCE_AFTER_TIMEOUT = 4


class _Adjourned(Exception):
    """What is left goes to a later inquiry."""


class Inquiry:
    def __init__(self, work: Work) -> None:
        self._work, self._flight, self._settings = work, work.flight, work.planner.settings
        self._until = time.monotonic() + _HOLD_MODEL_FOR
        self._passed: dict[Job, Chunk] = {}
        self._replica = work.flight.pick()
        spec = work.planner.spec
        # A model whose process is dead fails every row in the same words as the row that killed it.
        self._was_whole = bool(
            self._replica and not self._replica.has_failed_since_loading(spec.name, spec.version)
        )

    def run(self) -> None:
        with contextlib.suppress(_Adjourned):
            for chunk in self._work.chunks():
                for part in chunk.halves() if chunk.divisible else [chunk]:
                    self._search(part)

    def _search(self, suspect: Chunk) -> None:
        if not (chunk := suspect.still_wanted()):
            return
        if not chunk.divisible:
            self._judge(chunk)
        elif (failure := self._try(chunk).failure) and chunk.still_wanted():
            if failure.cause.crash:
                self._adjourn(chunk, failure, strikes=0)
            for half in chunk.halves():
                self._search(half)
        # Some rows are settled by now, so the next inquiry does not start where this one did.
        if time.monotonic() > self._until:
            raise _Adjourned

    def _judge(self, chunk: Chunk) -> None:
        strikes, patience = self._work.claim.strikes, 1
        while (failure := (landing := self._try(chunk, patience)).failure) and chunk.still_wanted():
            strikes += failure.cause is not Cause.MODEL_DEAD or self._was_whole
            if failure.cause is Cause.MALFORMED:
                self._work.ledger.fail([chunk.segments[0].job], "model_error", failure.message)
                return
            if failure.cause is Cause.INVALID or strikes >= _STRIKES_TO_BLAME:
                self._convict(landing.call, failure)
                return
            if failure.cause.crash:
                self._adjourn(chunk, failure, strikes)
            # A call that we gave up on may still be running, with this one queued behind it.
            patience = _PATIENCE_AFTER_TIMEOUT if failure.cause is Cause.TIMEOUT else 1
            if not chunk.segments[0].job.rows_failed:
                pause = backoff(1, self._settings.backoff_base, self._settings.backoff_cap)
                self._flight.land(time.monotonic() + pause)

    def _convict(self, call: Call, failure: Failure) -> None:
        job = call.chunk.segments[0].job
        if self._model_works_for(job, call.chunk, failure):
            self._work.blame(call, failure)
        else:
            code = "invalid_input" if failure.cause is Cause.INVALID else "model_error"
            row = call.chunk.segments[0].row_numbers[0]
            message = f"the model fails on row {row} and on every other row tried: {failure.message}"
            self._work.ledger.fail([job], code, message)
        if failure.cause.crash:
            self._work.note_crash(failure)
            raise _Adjourned

    def _model_works_for(self, job: Job, accused: Chunk, failure: Failure) -> bool:
        """Whether some other row of the job passes, or there is none to ask."""
        has_passed = job in self._passed or job.witness is not None
        if failure.cause.crash:
            return has_passed or job.rows_failed < _MOST_CRASHING_ROWS
        # A refusal is the model's considered answer. We doubt it only before skipping a large job.
        skips_many = self._work.planner.request.skip_bad_rows and job.rows > _SAMPLE_ROWS
        if accused.size == job.rows or (failure.cause is Cause.INVALID and (has_passed or not skips_many)):
            return True
        asked = False
        for witness in self._witnesses(job):
            asked, landing = True, self._try(replace(witness, label=None), keep=False)
            if landing.failure is None:
                return True
            if landing.failure.cause.crash:
                self._adjourn(accused, landing.failure, strikes=0)
        return not asked

    def _witnesses(self, job: Job) -> Iterator[Chunk]:
        """A row that has passed, a few times over. Failing that, rows from all over the job."""
        if job in self._passed:
            yield from [self._passed[job]] * _WITNESS_TRIES
            return
        step = -(-job.rows // _SAMPLE_ROWS)
        spread = range(0, job.rows, step)[::-1]
        for start in spread if job.witness is None else [job.witness] * _WITNESS_TRIES:
            stop = min(job.rows, start + step) if job.sequences else start + 1
            with contextlib.suppress(Refusal, StopIteration):  # Its block may have been freed.
                yield next(self._work.planner.chunks_in(job, (start, stop)))

    def _try(self, chunk: Chunk, patience: int = 1, *, keep: bool = True) -> Landing:
        if self._replica is None:
            raise _Adjourned
        self._flight.launch(chunk, self._replica, patience * self._settings.request_timeout, keep=keep)
        landing = self._flight.land()
        assert landing is not None
        if landing.failure is None:
            for segment in chunk.segments:
                one_row = Chunk(Kind.ROWS, [segment.cut(0, 1)]) if chunk.kind is Kind.ROWS else chunk
                self._passed[segment.job] = one_row
            return landing
        self._flight.counts["retries"] += 1
        if landing.failure.cause.passing and chunk.still_wanted():
            if keep:
                self._work.wait_out(chunk, landing.failure)
            raise _Adjourned
        return landing

    def _adjourn(self, chunk: Chunk, failure: Failure, strikes: int) -> None:
        """After a crash, the chunk gets a task to itself, so that the search goes on from here."""
        detail = self._work.note_crash(failure)
        self._work.set_back(Setback(chunk.members, detail, strikes, alone=True, suspect=True))
        raise _Adjourned
