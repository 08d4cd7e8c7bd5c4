"""The job record. Where a field has another name in Redis, this is the one place in Python that knows."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, NamedTuple, cast

import msgspec
from msgspec import Meta, Struct, field

from tritonq.core.codec import OutputItem
from tritonq.core.errors import DeadlineExceeded, JobCanceled, JobFailed, TritonqError
from tritonq.core.literals import Priority
from tritonq.core.status import Delivery, JobError, JobState, JobStatus, Timing

FORMAT = 2
"""The newest stored format that this release can read. Only a job that uses a payload store needs it."""
TASK_FORMAT = 2
"""The newest format of task that this release can run."""
Span = tuple[int, int]
"""The positions from a start up to, but not including, a stop."""
_Ms = Annotated[int, Meta(gt=-(2**45), lt=2**45)]
"""Milliseconds, up to about 1,000 years, so that a `datetime` can hold them."""


class JobSpan(NamedTuple):
    """A span of positions in one run of a job."""

    job: str
    run: int
    start: int
    stop: int


class Pin(Struct, frozen=True, gc=False):
    """What a job's tasks must agree on: the model version, and whether texts are sorted by length."""

    version: str
    sorted: bool


class _Header(Struct, kw_only=True, gc=False):
    """The fields that every stored format has."""

    format: int = 1
    id: str = ""
    tenant: str | None = field(default=None, name="owner")


class JobRecord(_Header, kw_only=True):
    """A job as it is stored. `docs/stored-format.md` describes the fields. Times are ms on Redis's clock."""

    model: str = ""
    priority: str = "normal"
    request: str = "{}"
    metadata: str = "{}"
    tags: tuple[str, ...] = ()
    trace: dict[str, str] | None = None
    notify: dict[str, str] = field(default_factory=dict)

    rows: int = 0
    input_bytes: int = field(default=0, name="bytes")
    blocks: int = 1
    lengths: dict[str, int] | None = None
    sequences: int = 0
    payload: str | None = None
    """The URL of the payload store that has its large blocks and pieces."""
    upload: dict[str, object] | None = None
    """Set while the record is a draft: its rows run as they arrive, but it is no job until its submit."""

    state: JobState = JobState.QUEUED
    run: int = 1
    error: JobError | None = None
    error_row: tuple[int, int] | None = None
    """The run that failed on a row, and that row. A released client's retry leaves it in place."""
    deliveries: dict[str, Delivery] | None = None
    messages: tuple[str, ...] = ()

    done: list[Span] | dict[str, None] | None = None
    """Lua writes an empty list as {}, so read `committed`."""
    rows_done: int = 0
    rows_failed: int = 0
    responses: int = 0
    known_good_row: int | None = field(default=None, name="witness")
    slice_rows: int | None = field(default=None, name="pace")
    pin: Pin | None = None

    created_at: _Ms = 0
    queued_at: _Ms = 0
    started_at: _Ms | None = None
    finished_at: _Ms | None = None
    deadline_at: int = 0
    held_ms: _Ms = 0
    triton_ms: _Ms = 0

    @property
    def ended(self) -> bool:
        return self.finished_at is not None

    @property
    def committed(self) -> Sequence[Span]:
        return self.done if isinstance(self.done, list) else ()

    @property
    def model_version(self) -> str | None:
        return self.pin.version if self.pin else None

    def raise_if_failed(self) -> None:
        """Raises the error of a job that failed, was canceled or timed out."""
        if self.error is None:
            return
        if self.state is JobState.CANCELED:
            raise JobCanceled(f"job {self.id} was canceled", job_id=self.id)
        if self.state is JobState.TIMED_OUT:
            raise DeadlineExceeded(f"job {self.id} timed out: {self.error.message}", job_id=self.id)
        message = f"job {self.id} failed ({self.error.code}): {self.error.message}"
        row = self.error_row[1] if self.error_row and self.error_row[0] == self.run else None
        raise JobFailed(message, code=self.error.code, job_id=self.id, row=row)


_decode = msgspec.json.Decoder(JobRecord).decode
_NOT_READABLE = (msgspec.DecodeError, ValueError, RecursionError)


def decode_record(text: bytes) -> JobRecord:
    """Parses a record. If its format is newer, only `format`, `id` and `tenant` are reliable."""
    try:
        return _decode(text)
    except _NOT_READABLE as error:
        header = _Header()
        with suppress(*_NOT_READABLE):
            header = msgspec.json.decode(text, type=_Header)
        if header.format <= FORMAT:
            raise _damaged(header.id, error) from None
        return JobRecord(format=header.format, id=header.id, tenant=header.tenant)


def _damaged(job_id: str, error: Exception) -> TritonqError:
    job = f"job {job_id}" if job_id else "a job"
    return TritonqError(f"the record of {job} is damaged ({error})")


class Estimates(Struct, frozen=True, gc=False):
    """The fields of a status that are worked out when it is read."""

    rows_ahead: int | None = None
    rows_per_second: float | None = None
    seconds_left: float | None = None


_NO_ESTIMATES = Estimates()


class Snapshot(Struct, gc=False):
    """One read of a job: its record, why it is waiting, and the output that the read asked for."""

    record: JobRecord
    now_ms: int
    detail: str | None = None
    items: Sequence[OutputItem] = ()
    cursor: int = 0
    """Where the next read of the output starts."""
    has_more: bool = False
    """The next read has output to fetch, which did not fit in this one or could not be read."""
    loss: str | None = None
    """Why the item at `cursor` could not be read."""
    refusal: TritonqError | None = None
    """Why this process cannot get at the job's payload store."""
    stamp_before: str = ""
    stamp: str = ""
    """The stamps of the responses before this read and before `cursor`. See `Cursor`."""

    @property
    def seconds_to_deadline(self) -> float:
        """After this long, a read finds the deadline passed."""
        return (self.record.deadline_at - self.now_ms + 1) / 1000

    def status(self, estimates: Estimates = _NO_ESTIMATES) -> JobStatus:
        record = self.record
        elapsed = (record.finished_at or self.now_ms) - record.queued_at
        held, triton = max(record.held_ms, record.triton_ms), record.triton_ms
        waiting = max(0, elapsed - held)
        try:
            metadata = json.loads(record.metadata)
        except _NOT_READABLE as error:
            raise _damaged(record.id, error) from None
        return JobStatus(
            id=record.id,
            model=record.model,
            state=record.state,
            run=record.run,
            priority=cast("Priority", record.priority),
            rows_total=record.rows,
            rows_done=record.rows_done,
            rows_failed=record.rows_failed,
            error=record.error,
            detail=self.detail,
            model_version=record.model_version,
            created_at=_time(record.created_at),
            started_at=_time(record.started_at) if record.started_at else None,
            finished_at=_time(record.finished_at) if record.finished_at else None,
            timing=Timing(waiting=waiting / 1000, triton=triton / 1000, other=(held - triton) / 1000),
            metadata=metadata,
            deliveries=record.deliveries or {},
            tenant=record.tenant,
            tags=record.tags,
            rows_ahead=estimates.rows_ahead,
            rows_per_second=_rounded(estimates.rows_per_second),
            seconds_left=_rounded(estimates.seconds_left),
        )


def _rounded(estimate: float | None) -> float | None:
    """Keeps three significant digits."""
    return estimate and float(f"{estimate:.3g}")


def _time(ms: int) -> datetime:
    return datetime.fromtimestamp(ms / 1000, UTC)
