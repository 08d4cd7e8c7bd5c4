"""Jobs and their changes of state, in memory. For the real client, the Lua scripts do this in Redis."""

import copy
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tritonq.core.codec import OutputItem
from tritonq.core.errors import DeadlineExceeded, IdempotencyConflict, JobCanceled, JobFailed
from tritonq.core.options import CommonFields
from tritonq.core.record import JobRecord, Pin, Snapshot
from tritonq.core.settings import ClientSettings
from tritonq.core.status import Delivery, JobError, JobState
from tritonq.core.tenants import settings_of
from tritonq.store import admission
from tritonq.store.jobs import JobStore, NewJob
from tritonq.testing.model import ModelFunction, ModelRun
from tritonq.testing.transport import LocalEvents, MemoryPayloads, NoRedis

VERSION = "1"
"""The version that answers a job which names none."""
PAUSED = "the model is paused: its jobs wait for `resume`, and their deadlines keep running"
_LIMIT_FACTOR = {"low": 0.8, "normal": 1, "high": 1.1}  # As in `admission.lua`.


@dataclass(eq=False)
class _Job:
    record: JobRecord
    common: CommonFields
    new: NewJob
    blocks: Sequence[bytes]
    items: list[OutputItem] = field(default_factory=list)


class MemoryJobs(JobStore):
    """Runs each job on the thread that submits, retries or resumes it, with the lock released.

    There is no sweeper: a job times out or expires when a call finds that its time is up.
    """

    def __init__(self, redis: NoRedis, settings: ClientSettings, models: Mapping[str, ModelFunction]) -> None:
        super().__init__(redis, settings)
        self.models, self.events, self.payloads = models, LocalEvents(redis), MemoryPayloads(redis)
        self.paused: set[str] = set()
        self.counters: defaultdict[tuple[Literal["model", "tenant"], str], Counter[str]] = defaultdict(
            Counter
        )
        self.lock = threading.RLock()
        self._jobs: dict[str, _Job] = {}
        self._ids_by_key: dict[str | None, str] = {}

    def reserve(self, common: CommonFields, job: NewJob, index: bytes) -> None:
        """Leaves all checks to `submit`."""

    def submit(self, common: CommonFields, jobs: Sequence[NewJob], blobs: Sequence[bytes]) -> Iterator[str]:
        for number, new in enumerate(jobs):
            blocks = [blobs[number]] if blobs else self.payloads.uploads.pop(new.id)
            with self.lock:
                job = self._with_same_key(new) or self._add(common, new, blocks)
            self._run(job)
            yield job.record.id

    def cancel(self, job_id: str, patience: float | None = None) -> None:
        with self.lock:
            if (job := self._find(job_id)) and not job.record.ended:
                self._finish(
                    job, JobState.CANCELED, JobError(code="canceled", message="the job was canceled")
                )

    def retry(self, record: JobRecord) -> None:
        if refusal := self.try_retry(record):
            raise admission.error(refusal)

    def try_retry(self, record: JobRecord) -> admission.Refusal | None:
        with self.lock:
            if not ((job := self._find(record.id)) and job.record.error and job.record.run == record.run):
                return None
            if refusal := self._refusal(job.record):
                return refusal
            job.record.run += 1
            self._enqueue(job)
        self._run(job)
        return None

    def delete(self, job_id: str) -> None:
        with self.lock:
            self.cancel(job_id)
            self._jobs.pop(job_id, None)

    def resume(self, model: str) -> None:
        """Runs the jobs that were held, by priority and then by age."""
        with self.lock:
            self.paused.discard(model)
            held = [job for job in self._jobs.values() if job.record.model == model]
        for job in sorted(held, key=lambda job: -_LIMIT_FACTOR[job.record.priority]):
            self._run(job)

    def snapshot(self, job_id: str) -> Snapshot | None:
        """Returns the job as it is now, with all its output."""
        with self.lock:
            if not (job := self._find(job_id)):
                return None
            return Snapshot(copy.copy(job.record), self._redis.now_ms(), self._detail(job), job.items)

    def snapshots(self) -> list[Snapshot]:
        """Returns all the jobs, oldest first."""
        with self.lock:
            return list(filter(None, map(self.snapshot, list(self._jobs))))

    def _find(self, job_id: str) -> _Job | None:
        if not (job := self._jobs.get(job_id)):
            return None
        record, now = job.record, self._redis.now_ms()
        if not record.ended and now >= record.deadline_at:
            late = f"not finished within its deadline of {job.common.deadline_ms / 1000:g} s"
            message = "; ".join(filter(None, [late, self._detail(job)]))
            self._finish(job, JobState.TIMED_OUT, JobError(code="deadline_exceeded", message=message))
        if record.finished_at is not None and now > record.finished_at + job.common.ttl_ms:
            del self._jobs[job_id]
        return self._jobs.get(job_id)

    def _detail(self, job: _Job) -> str | None:
        return PAUSED if job.record.model in self.paused and not job.record.ended else None

    def _with_same_key(self, new: NewJob) -> _Job | None:
        job = self._find(self._ids_by_key.get(new.idempotency, ""))
        if job and job.new.fingerprint != new.fingerprint:
            raise IdempotencyConflict(
                f"job {job.record.id} has this idempotency_key, with another model, input or options: "
                "use a new key",
                job_id=job.record.id,
            )
        return job

    def _add(self, common: CommonFields, new: NewJob, blocks: Sequence[bytes]) -> _Job:
        record = JobRecord(
            id=new.id,
            tenant=common.tenant,
            model=common.model,
            priority=common.priority,
            request=common.request,
            metadata=new.metadata or "{}",
            tags=tuple(common.tags or ()),
            notify=common.notify or {},
            rows=new.rows,
            input_bytes=new.input_bytes,
            created_at=self._redis.now_ms(),
        )
        if refusal := self._refusal(record):
            raise admission.error(refusal)
        job = self._jobs[new.id] = _Job(record, common, new, blocks)
        if new.idempotency:
            self._ids_by_key[new.idempotency] = new.id
        self._enqueue(job)
        return job

    def _refusal(self, record: JobRecord) -> admission.Refusal | None:
        """Applies `max_backlog_rows` and `max_backlog_jobs`."""
        tenant, rows = record.tenant, record.rows - record.rows_done
        if tenant and (limit := settings_of(tenant, self._settings.tenants).max_backlog_rows):
            if rows > limit:
                return admission.Refusal("too_many_rows", limit, rows, tenant)
            backlog = sum(each.rows - each.rows_done for each in self._backlog() if each.tenant == tenant)
            if backlog + rows > limit:
                self.counters["tenant", tenant]["refused"] += 1
                return admission.Refusal("tenant_full", limit, rows, tenant, backlog)
        most = math.ceil(self._settings.max_backlog_jobs * _LIMIT_FACTOR[record.priority])
        if len(self._jobs) >= most and len(self._backlog()) >= most:
            return admission.Refusal("backlog_full", most)
        return None

    def _backlog(self) -> list[JobRecord]:
        return [each.record for each in self.snapshots() if not each.record.ended]

    def _enqueue(self, job: _Job) -> None:
        record = job.record
        record.state, record.queued_at = JobState.QUEUED, self._redis.now_ms()
        record.deadline_at = record.queued_at + job.common.deadline_ms
        record.started_at = record.finished_at = record.error = record.deliveries = None
        self._count(record)
        self.events.announce(record.id)

    def _run(self, job: _Job) -> None:
        record = job.record
        with self.lock:
            if not self._find(record.id) or record.state is not JobState.QUEUED or self._detail(job):
                return
            record.state, record.started_at = JobState.RUNNING, self._redis.now_ms()
            started = copy.copy(record)
        try:
            (run := ModelRun(started, job.blocks)).run(self.models)
        except BaseException:  # After Ctrl-C or `pytest.fail`, nothing else would end the job.
            self.cancel(record.id)
            raise
        with self.lock:
            if self._find(record.id) and record.run == started.run and not record.ended:
                self._commit(job, run)
                self._end_run(job, run.error)

    def _commit(self, job: _Job, run: ModelRun) -> None:
        if not run.items:
            return
        record = job.record
        self._count(record, rows=run.rows_done - record.rows_done, rows_failed=len(run.skipped))
        job.items = job.items + run.items  # Snapshots hold the old list.
        record.rows_done, record.done, record.responses = run.rows_done, [(0, run.rows_done)], run.responses
        record.rows_failed += len(run.skipped)
        record.pin = Pin(run.options.version or VERSION, sorted=False)

    def _end_run(self, job: _Job, error: JobFailed | JobCanceled | DeadlineExceeded | None) -> None:
        match error:
            case None:
                self._finish(job, JobState.SUCCEEDED)
            case JobCanceled():
                self.cancel(job.record.id)
            case DeadlineExceeded():
                self._finish(job, JobState.TIMED_OUT, JobError(code="deadline_exceeded", message=str(error)))
            case JobFailed():
                job.record.error_row = None if error.row is None else (job.record.run, error.row)
                self._finish(job, JobState.FAILED, JobError(code=error.code, message=str(error)))

    def _finish(self, job: _Job, state: JobState, error: JobError | None = None) -> None:
        record = job.record
        record.state, record.error, record.finished_at = state, error, self._redis.now_ms()
        record.deliveries = {kind: Delivery(state="pending", attempts=0) for kind in record.notify}
        self._count(record, **{state: 1})
        self.events.announce(record.id)

    def _count(self, record: JobRecord, **amounts: int) -> None:
        self.counters["model", record.model].update(amounts)
        if record.tenant:
            self.counters["tenant", record.tenant].update(amounts)
