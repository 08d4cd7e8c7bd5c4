"""Remembers that a model is slower than `request_timeout`, so that not every waiting job has to prove it."""

from dataclasses import dataclass, field

from tritonq_workers.planning.chunks import ClaimedJob
from tritonq_workers.planning.spec import ModelSpec

_SLOW_JOBS_NEEDED = 3


@dataclass
class _Evidence:
    good_row_was_late: bool = False
    slow_jobs: dict[str, set[str]] = field(default_factory=dict)
    """The ids of jobs with a row that timed out alone, by their options, which can be the cause."""
    found_at_ms: int = 0

    def concerns(self, job: ClaimedJob) -> bool:
        """Returns whether the job was already waiting. The model may have recovered for a later one."""
        return job.record.queued_at <= self.found_at_ms


class SlowModels:
    """What this process has seen. One answer in time clears a model."""

    def __init__(self) -> None:
        self._evidence: dict[tuple[str, str], _Evidence | None] = {}
        """None stands for a model that has answered in time."""

    def note_answer(self, spec: ModelSpec) -> None:
        self._evidence[spec.name, spec.version] = None

    def note_late_good_row(self, spec: ModelSpec, now_ms: int) -> None:
        self._evidence[spec.name, spec.version] = _Evidence(good_row_was_late=True, found_at_ms=now_ms)

    def note_slow_row(self, spec: ModelSpec, job: ClaimedJob, now_ms: int) -> None:
        """Counts a row that timed out alone. If the model has answered in time, the row is at fault."""
        if (evidence := self._evidence.get((spec.name, spec.version), _Evidence())) is None:
            return
        if not evidence.concerns(job):
            evidence = _Evidence()
        self._evidence[spec.name, spec.version] = evidence
        evidence.slow_jobs.setdefault(job.record.request, set()).add(job.record.id)
        evidence.found_at_ms = now_ms

    def is_too_slow_for(self, spec: ModelSpec, job: ClaimedJob) -> bool:
        evidence = self._evidence.get((spec.name, spec.version))
        if not (evidence and evidence.concerns(job)):
            return False
        others_were_slow = len(evidence.slow_jobs.get(job.record.request, ())) >= _SLOW_JOBS_NEEDED
        return evidence.good_row_was_late or (others_were_slow and job.record.known_good_row is None)
