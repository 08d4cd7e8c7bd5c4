"""What a job's record says, as users see it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from tritonq.core.errors import DeadlineExceeded, JobCanceled, JobFailed, TritonqError
from tritonq.store.jobs import Record, Snapshot


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELED = "canceled"
    TIMED_OUT = "timed_out"

    @property
    def final(self) -> bool:
        return self not in (JobState.QUEUED, JobState.RUNNING)


@dataclass(frozen=True, kw_only=True)
class JobError:
    """Why a job ended without succeeding."""

    code: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The seconds of a job's current run: with no worker on it, with calls in Triton, and the rest."""

    waiting: float
    triton: float
    other: float


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """How far a webhook or an `on_done` task has come: `pending`, `delivered` or `failed`."""

    state: str
    attempts: int
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    id: str
    model: str
    state: JobState
    run: int
    priority: str
    rows_total: int
    rows_done: int
    rows_failed: int
    error: JobError | None
    detail: str | None
    model_version: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    timing: Timing
    metadata: dict[str, Any]
    deliveries: dict[str, Delivery]


def to_status(snapshot: Snapshot) -> JobStatus:
    record = snapshot.record
    elapsed = record.get("finished_at", snapshot.now_ms) - record["queued_at"]
    held = max(record["held_ms"], record["triton_ms"])
    return JobStatus(
        id=record["id"],
        model=record["model"],
        state=JobState(record["state"]),
        run=record["run"],
        priority=record["priority"],
        rows_total=record["rows"],
        rows_done=record["rows_done"],
        rows_failed=record["rows_failed"],
        error=JobError(**record["error"]) if "error" in record else None,
        detail=snapshot.detail,
        model_version=model_version(record),
        created_at=_time(record["created_at"]),
        started_at=_time(record["started_at"]) if "started_at" in record else None,
        finished_at=_time(record["finished_at"]) if "finished_at" in record else None,
        timing=Timing(
            waiting=max(0, elapsed - held) / 1000,
            triton=record["triton_ms"] / 1000,
            other=(held - record["triton_ms"]) / 1000,
        ),
        metadata=json.loads(record.get("metadata", "{}")),
        deliveries={kind: Delivery(**fields) for kind, fields in record.get("deliveries", {}).items()},
    )


def status_json(status: JobStatus) -> dict[str, Any]:
    """The one JSON form of a status, with times in RFC 3339."""
    fields = {name: _plain(value) for name, value in vars(status).items()}
    return fields | {"deliveries": {kind: _plain(each) for kind, each in status.deliveries.items()}}


def _plain(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds")
    return dict(vars(value)) if isinstance(value, JobError | Timing | Delivery) else value


def model_version(record: Record) -> str | None:
    return record["pin"]["version"] if "pin" in record else None


def error_of(record: Record) -> TritonqError | None:
    """What to raise at someone who wants this job's result."""
    if "error" not in record:
        return None
    job_id, code, message = record["id"], record["error"]["code"], record["error"]["message"]
    if record["state"] == JobState.CANCELED:
        return JobCanceled(f"job {job_id} was canceled", job_id=job_id)
    if record["state"] == JobState.TIMED_OUT:
        return DeadlineExceeded(f"job {job_id} timed out: {message}", job_id=job_id)
    return JobFailed(f"job {job_id} failed ({code}): {message}", code=code, job_id=job_id)


def _time(ms: int) -> datetime:
    return datetime.fromtimestamp(ms / 1000, UTC)
