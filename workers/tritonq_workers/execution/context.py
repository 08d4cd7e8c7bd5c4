"""What the pipeline and the inquiry both work with, and what they leave for the task's finish."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tritonq.store.leases import Lease, Member, Setback
from tritonq.store.scripts import to_json
from tritonq_workers.background.heartbeat import Holding
from tritonq_workers.execution.calls import Call
from tritonq_workers.execution.in_flight import Flight
from tritonq_workers.execution.result_buffer import Ledger
from tritonq_workers.planning.chunks import Chunk, Job, Kind
from tritonq_workers.planning.pacing import backoff
from tritonq_workers.planning.planner import Planner
from tritonq_workers.triton.failures import Cause, Failure

_LONGEST_WAIT = 2.0
_TOGETHER_MS = 1000


@dataclass(frozen=True)
class Claim:
    """The answer of `claim.lua`."""

    model: str
    request: str
    permits: int
    limit: int
    bulk: bool
    alone: bool
    strikes: int
    waiting_for: str
    waited_ms: int
    jobs: Sequence[Job]

    def waited_ms_for(self, what: str) -> int:
        return self.waited_ms if what == self.waiting_for else 0

    def waiting(self, members: Sequence[Member], what: str, detail: str) -> Setback:
        """Rows that wait through no fault of their own. The longer they have, the less often they ask."""
        delay = backoff(1, 0.05 + self.waited_ms_for(what) / 1000, _LONGEST_WAIT)
        return Setback(members, detail, self.strikes, self.alone, round(1000 * delay), waiting_for=what)


@dataclass
class Work:
    claim: Claim
    jobs: Sequence[Job]
    holding: Holding
    planner: Planner
    flight: Flight
    ledger: Ledger
    setbacks: list[Setback] = field(default_factory=list)
    pause: str | None = None
    """Why no task of this model should start for a moment."""
    pace: int | None = None
    limit: int | None = None

    @property
    def lease(self) -> Lease:
        return self.holding.lease

    def chunks(self) -> Iterator[Chunk]:
        """What is owed and still wanted. A sequence whose label is in use waits for its turn."""
        labels: set[str] = set()
        for planned in self.planner.chunks(self.jobs, self.ledger.refuse):
            if planned.label is not None:
                label = to_json(planned.label)
                if label in labels or not self.lease.take_turns([label]):
                    self.set_back(
                        self.claim.waiting(planned.members, "turn", f"sequence id {label} is in use")
                    )
                    continue
                labels.add(label)
            yield planned

    def set_back(self, setback: Setback) -> None:
        """Rows with the same fate share one new task."""

        def fate(of: Setback) -> object:
            return of.strikes, of.alone, of.waiting_for, of.suspect

        for number, other in enumerate(self.setbacks):
            if fate(other) == fate(setback):
                self.setbacks[number] = replace(other, members=[*other.members, *setback.members])
                return
        self.setbacks.append(setback)

    def set_back_apart(self, chunk: Chunk, setback: Setback) -> None:
        """Gives each job of a shared chunk a task of its own, so that none sits through another's trouble."""
        if len(parts := chunk.by_job()) == 1:
            self.set_back(setback)
        else:
            self.setbacks += [replace(setback, members=part.members) for part in parts]

    def wait_out(self, chunk: Chunk, failure: Failure) -> None:
        """For a failure that says nothing about the rows."""
        detail = f"Triton cannot take the call now ({failure.message})"
        turned_away = failure.cause is not Cause.OUTAGE
        if turned_away:
            setback = self.claim.waiting(chunk.members, "room", detail)
            if failure.cause is Cause.UNWILLING and self.claim.waited_ms_for("room") > _TOGETHER_MS:
                self.set_back_apart(chunk, setback)
            else:
                self.set_back(setback)
        if not self.flight.has_replica or (turned_away and not self.flight.counts["chunks"]):
            self.pause = detail

    def note_crash(self, failure: Failure) -> str:
        remedy = ": restart Triton, or unload and load the model" if failure.cause is Cause.MODEL_DEAD else ""
        detail = f"Triton or the model's process died ({failure.message}){remedy}"
        if not self.flight.has_replica:
            self.pause = detail
        return detail

    def blame(self, call: Call, failure: Failure) -> None:
        """Skips the rows of an indivisible chunk, or fails its job."""
        chunk, job = call.chunk, call.chunk.segments[0].job
        rows = [row for segment in chunk.segments for row in segment.row_numbers]
        code = "invalid_input" if failure.cause is Cause.INVALID else "model_error"
        if chunk.kind is Kind.WHOLE:
            self.ledger.fail([job], code, failure.message)
            return
        bad = rows[min(failure.step, len(rows) - 1)]
        message = f"it crashed Triton ({failure.message})" if failure.cause.crash else failure.message
        if not self.planner.request.skip_bad_rows:
            self.ledger.fail([job], code, f"row {bad}: {message}")
            return
        errors = {
            row: message if row == bad else f"its sequence failed at row {bad}: {message}" for row in rows
        }
        self.ledger.skip(call, errors, self.planner.empty_outputs())
