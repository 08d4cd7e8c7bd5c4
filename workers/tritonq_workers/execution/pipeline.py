"""The ordinary way to run a task: one pass over its chunks, with several in flight.

A chunk that fails is not waited for. It goes into a task of its own, so that the worker stays free.
"""

from __future__ import annotations

import time

from tritonq.store.leases import Setback
from tritonq_workers.execution.calls import Call
from tritonq_workers.execution.context import Work
from tritonq_workers.execution.in_flight import Landing
from tritonq_workers.planning.chunks import Chunk
from tritonq_workers.planning.pacing import SLICE_SECONDS, backoff, next_limit, slice_rows
from tritonq_workers.triton.failures import Cause, Failure

_START_WORK_FOR = 2 * SLICE_SECONDS
_FAILURES_IN_A_ROW = 8


class Pipeline:
    def __init__(self, work: Work) -> None:
        self._work, self._claim, self._flight = work, work.claim, work.flight
        self._started_at = time.monotonic()
        self._rows_landed = self._failures_in_a_row = 0
        self._crowded = self._turned_away = self._stopped = False

    def run(self) -> None:
        work, flight = self._work, self._flight
        if not self._send_all() and flight.calls and not self._stopped:
            self._share_the_rest()
        while flight.calls:
            # A task that ends soon keeps its permits for its job's next one, ahead of lower priorities.
            if time.monotonic() - self._started_at > _START_WORK_FOR:
                work.holding.permits = len(flight.calls)
            self._settle(flight.land())
        work.pace = self._pace()
        if flight.counts["chunks"] or self._turned_away:
            latency = flight.seconds_in_triton / max(1, flight.counts["chunks"])
            crowded = self._crowded or (self._claim.bulk and not self._failures_in_a_row)
            work.limit = next_limit(
                self._claim.limit, latency, crowded=crowded, turned_away=self._turned_away
            )

    def _send_all(self) -> bool:
        """Returns whether every chunk was sent before the task's time was up."""
        flight, permits = self._flight, self._claim.permits
        # A large job's first task sends one round and shares the rest at once, since nobody else has any.
        first_of_many = self._claim.bulk and self._work.jobs[0].pace is None and not self._claim.strikes
        until = self._started_at + (0 if first_of_many else _START_WORK_FOR)
        for sent, planned in enumerate(self._work.chunks()):
            while len(flight.calls) >= permits and time.monotonic() < until:
                self._crowded = True
                self._settle(flight.land(until))
            if self._stopped or (sent >= permits and time.monotonic() >= until):
                return False
            if chunk := planned.still_wanted():
                if not (replica := flight.pick()):
                    self._stopped = True
                    return False
                lone = permits == 1 and chunk.size == sum(job.rows for job in self._claim.jobs)
                flight.launch(chunk, replica, self._work.planner.settings.request_timeout, lone=lone)
        return True

    def _share_the_rest(self) -> None:
        work = self._work
        work.ledger.commit()
        keep = [member for call in self._flight.calls for member in call.chunk.members]
        keep += [member for setback in work.setbacks for member in setback.members]
        work.lease.share(keep, pace=self._pace(), permits=len(self._flight.calls))

    def _pace(self) -> int | None:
        job, *others = self._claim.jobs
        if others or (unit_rows := self._work.planner.unit_rows(job)) is None:
            return None
        speed = self._rows_landed / (time.monotonic() - self._started_at)
        return slice_rows(speed, job.bytes / job.rows, unit_rows, self._claim.permits)

    def _settle(self, landing: Landing | None) -> None:
        if landing is None:
            return
        self._rows_landed += landing.call.chunk.size if landing.failure is None else 0
        self._failures_in_a_row = 0 if landing.failure is None else self._failures_in_a_row + 1
        if landing.failure and (chunk := landing.call.chunk.still_wanted()):
            self._handle(landing.call, chunk, landing.failure)
        self._stopped |= self._failures_in_a_row >= _FAILURES_IN_A_ROW or self._work.pause is not None

    def _handle(self, call: Call, chunk: Chunk, failure: Failure) -> None:
        work, cause = self._work, failure.cause
        self._flight.counts["retries"] += 1
        its_own = not (call.chunk.divisible or work.planner.spec.merges_requests)
        halving_may_help = cause is not Cause.FAULT and chunk.divisible

        if cause.passing:
            work.wait_out(chunk, failure)
            if cause is not Cause.OUTAGE:
                self._turned_away = self._stopped = True
        elif cause.crash:
            # Once may be chance. After twice, each more try would cost another restart.
            again, detail = self._claim.strikes > 0, work.note_crash(failure)
            work.set_back(Setback(chunk.members, detail, int(not again), alone=again, suspect=again))
        elif cause is Cause.MALFORMED and len(call.chunk.by_job()) == 1:
            work.ledger.fail([chunk.segments[0].job], "model_error", failure.message)
        elif cause is Cause.INVALID and its_own and not work.planner.request.skip_bad_rows:
            work.blame(call, failure)
        elif cause is not Cause.INVALID and not halving_may_help and self._may_retry():
            self._retry(chunk, failure)
        else:
            detail = f"looking for the rows at fault: {failure.message}"
            work.set_back(Setback(chunk.members, detail, alone=True))

    def _retry(self, chunk: Chunk, failure: Failure) -> None:
        settings, strikes = self._work.planner.settings, self._claim.strikes + 1
        delay = backoff(strikes, settings.backoff_base, settings.backoff_cap)
        detail = f"trying again after an error, {strikes} of {settings.retries}: {failure.message}"
        setback = Setback(chunk.members, detail, strikes, delay_ms=round(1000 * delay))
        if strikes == 1:
            self._work.set_back(setback)
        else:
            self._work.set_back_apart(chunk, setback)

    def _may_retry(self) -> bool:
        """A job that is known to have bad rows gets one retry a chunk, or it would crawl."""
        retries = self._work.planner.settings.retries
        return self._claim.strikes < (min(1, retries) if self._work.jobs[0].rows_failed else retries)
