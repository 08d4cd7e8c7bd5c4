"""Runs one task: claims it, finds its model, sends its chunks, and hands back the rows that are left."""

import logging
from functools import lru_cache, partial
from typing import Any

from tritonq.core.errors import InvalidSettings, ScriptError, StoreUnavailable
from tritonq.core.options import InferenceOptions, drop_none
from tritonq.core.record import JobSpan, Pin
from tritonq.store import catalog
from tritonq.store.leases import Claim, ClaimRefused, Lease, LeaseLost, PendingWork, TaskOutcome
from tritonq.store.objects.storage import StorageDown
from tritonq_workers.execution.bad_rows import BadRowSearch
from tritonq_workers.execution.blocks import BlockReader
from tritonq_workers.execution.calls import CallContext
from tritonq_workers.execution.context import PAYLOADS, UPLOAD, VERSION, TaskContext, seconds_waited, wait_for
from tritonq_workers.execution.harmful_rows import HarmfulRowSearch
from tritonq_workers.execution.in_flight import InFlightCalls, ShuttingDown
from tritonq_workers.execution.pipeline import Pipeline
from tritonq_workers.execution.result_buffer import ResultBuffer
from tritonq_workers.execution.retry_policy import Search
from tritonq_workers.execution.runtime import LeaseState, Runtime
from tritonq_workers.execution.tracing import task_span
from tritonq_workers.execution.wrapped_calls import Wrapping, wrapping_of
from tritonq_workers.logs import log_context
from tritonq_workers.planning.chunks import ClaimedJob, Clock
from tritonq_workers.planning.classes import check_unchanged, requested_outputs
from tritonq_workers.planning.planner import Planner
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.planning.validation import JobRejected
from tritonq_workers.triton.pool import Unavailable, VersionMissing
from tritonq_workers.triton.transport import InferRequest

_log = logging.getLogger(__name__)
_UPLOADING = "the model needs the whole input, which was still being uploaded"
_JOBS_NAMED = 20  # Celery cuts a task's result at 1,024 characters.
_decode_options = lru_cache(maxsize=64)(InferenceOptions.decode)
Summary = dict[str, Any]
"""What Flower shows as the task's result."""


class JobsFailed(Exception):
    """Marks the Celery task as failed. The jobs' own records already say so."""


def run_task(runtime: Runtime, task_id: str, message_id: str, model: str) -> Summary:
    lease = runtime.new_lease(task_id)
    started_at = runtime.clock()
    try:
        claim = lease.claim(message_id, runtime.hints(model))
        if not claim.pending:
            lease.finish()
            return {"skipped": "its jobs have ended"}
        with log_context(task=message_id, model=claim.model, jobs=[each.record.id for each in claim.pending]):
            return _Task(runtime, lease, claim, started_at).run()
    except ClaimRefused as refused:
        if refused.newer_format:
            _log.warning("%s", refused, extra={"task": message_id})
        return {"skipped": str(refused)}
    except (JobsFailed, StoreUnavailable):
        raise
    except ScriptError as error:
        lease.give_up(message_id, str(error), "internal_error")
        raise
    except Exception as error:
        lease.give_up(message_id, f"the worker raised {type(error).__name__}", "worker_lost")
        raise


def _claimed(work: PendingWork, clock_offset: float, clock: Clock) -> ClaimedJob:
    deadline = clock_offset + work.record.deadline_at / 1000
    return ClaimedJob(work.record, work.spans, deadline, clock, work.small_input, work.record.rows_failed)


class _Task:
    def __init__(self, runtime: Runtime, lease: Lease, claim: Claim, started_at: float) -> None:
        self._runtime, self._lease, self._claim = runtime, lease, claim
        self._options = _decode_options(claim.request)
        self._settings, self._pool = runtime.settings.of_model(claim.model), runtime.pools.of(claim.model)
        self._triton_name = runtime.settings.triton_name(claim.model)
        offset = started_at - claim.now_ms / 1000  # From Redis's clock to ours.
        claimed = [_claimed(work, offset, runtime.clock) for work in claim.pending]
        self._state = LeaseState(lease, claimed, started_at)
        self._buffer = ResultBuffer(lease, claimed, runtime.clock, runtime.leases, runtime.objects)
        # A task runs one model version. Jobs with another pin are handed back when it finishes.
        self._pin = claimed[0].record.pin
        self._jobs = [job for job in claimed if job.record.pin == self._pin]

    def run(self) -> Summary:
        self._runtime.leases.add(self._state)
        try:
            summary = {"jobs": len(self._jobs)} | self._run_or_wait_for_payloads()
        except (LeaseLost, StoreUnavailable) as error:
            _log.warning("left the task to the sweeper: %s", str(error) or "its lease is lost")
            return {"skipped": "the lease is lost"}
        finally:
            self._runtime.leases.discard(self._state)
        rows, seconds = self._buffer.rows, self._runtime.clock() - self._state.claimed_at
        summary |= {"rows": rows, "rows_per_s": round(rows / seconds, 1)}
        _log.info("task done: %s", summary)
        summary["job_ids"] = " ".join(job.record.id for job in self._jobs[:_JOBS_NAMED])
        if self._buffer.failures:
            raise JobsFailed(f"{self._buffer.failures[0]} {summary}")
        return summary

    def _run_or_wait_for_payloads(self) -> Summary:
        try:
            self._runtime.objects.check_job(self._jobs[0].record)
        except InvalidSettings as error:
            detail = f"a worker cannot run it: {error}"
        else:
            try:
                return self._find_model_and_run()
            except StorageDown as error:
                detail = str(error)
        self._lease.finish(TaskOutcome(rest=wait_for(self._claim, PAYLOADS, [], detail)))
        return {"waiting": detail}

    def _find_model_and_run(self) -> Summary:
        version = self._pin.version if self._pin else self._options.version
        try:
            spec = self._find_model(version)
            self._pool.check_transport(spec)
            wrapping = wrapping_of(self._runtime, self._claim.model, spec, self._settings)
            check_unchanged(self._options, self._settings.trim, has_postprocess=wrapping.has_postprocess)
        except Unavailable as why:
            self._lease.finish(TaskOutcome(backoff=str(why)))
            return {"waiting": str(why)}
        except VersionMissing as why:
            self._wait_for_version(str(version), str(why))
            return {"waiting": str(why)}
        except JobRejected as error:
            self._buffer.fail(self._jobs, error.code, str(error))
            self._lease.finish(TaskOutcome(reached_triton=True))
            return {}
        if self._jobs[0].record.upload and (spec.sequence_slots or not spec.max_batch_size):
            # The catalog was out of date when the upload began: this model may need all the rows at once.
            self._hand_back(UPLOAD, _UPLOADING)
            return {"waiting": _UPLOADING}
        with task_span(spec, self._jobs) as trace_headers:
            context = self._prepare(spec, wrapping, trace_headers)
            self._send_chunks(context)
        waiting = context.outcome.backoff or next((retry.detail for retry in context.outcome.retries), None)
        bursts, extensions = context.in_flight.bursts_answered or None, self._lease.extensions or None
        return drop_none(version=spec.version, waiting=waiting, bursts=bursts, extensions=extensions)

    def _find_model(self, version: str | None) -> ModelSpec:
        model = self._claim.model
        try:
            return self._pool.resolve(self._triton_name, version, load=self._settings.load_on_demand)
        except JobRejected as unknown:
            down = ", ".join(replica.address for replica in self._pool.replicas if replica.problem)
            if down and catalog.has_model(self._runtime.redis, model):
                raise Unavailable(f"Triton is unavailable at {down}, and no other has the model") from None
            if self._pin:
                raise VersionMissing(str(unknown)) from None
            raise

    def _wait_for_version(self, version: str, why: str) -> None:
        if not (self._pin or self._pool.may_get_version(self._triton_name, version)):
            self._buffer.fail(self._jobs, "model_not_found", why)
        elif seconds_waited(self._claim, VERSION) >= self._settings.version_grace:
            remedy = "submit the job again, and let the model's version_policy keep old versions loaded"
            self._buffer.fail(self._jobs, "version_gone", f"{why}: {remedy}")
        self._hand_back(VERSION, why)

    def _hand_back(self, waiting_for: str, detail: str) -> None:
        spans = [JobSpan(job.record.id, job.record.run, *span) for job in self._jobs for span in job.spans]
        retry = wait_for(self._claim, waiting_for, spans, detail)
        self._lease.finish(TaskOutcome(reached_triton=True, retries=[retry]))

    def _prepare(self, spec: ModelSpec, wrapping: Wrapping, trace_headers: dict[str, str]) -> TaskContext:
        runtime, settings = self._runtime, self._settings
        pin = self._lease.pin = self._pin or Pin(spec.version, settings.group_by_length)
        if not spec.max_batch_size:
            declared = runtime.settings.declared_batch_size(self._claim.model)
            settings = settings.model_copy(update={"batch_size": declared})
        sharing = runtime.sharing.of(wrapping.view, settings.share_requests, self._options.outputs)
        if len(self._jobs) > 1:
            sharing.ask_other_workers()
        timeout_us = settings.triton_queue_timeout and round(1e6 * settings.triton_queue_timeout)
        scheduling = drop_none(priority=settings.triton_priority or None, timeout=timeout_us)
        outputs, headers = requested_outputs(self._options, wrapping.view), tuple(trace_headers.items())
        request = InferRequest(
            spec.name, spec.version, outputs, scheduling, headers, class_count=self._options.class_count
        )
        calls = CallContext(
            spec, self._pool, request, self._state.inbox, runtime.clock, sharing, wrapping.starter
        )
        in_flight = InFlightCalls(runtime, calls, self._claim, self._state, self._buffer)
        read = BlockReader(runtime.payloads, runtime.objects, self._jobs)
        may_share = partial(sharing.is_allowed, self._options.outputs)
        planner = Planner(
            wrapping.view, self._options, settings, pin.sorted, read, may_share, wrapping.padding
        )
        return TaskContext(self._jobs, self._state, planner, in_flight, self._buffer, calls.clock)

    def _send_chunks(self, context: TaskContext) -> None:
        try:
            if self._claim.search in (Search.CRASHES, Search.TIMEOUTS):
                HarmfulRowSearch(context).run()
            else:
                (BadRowSearch if self._claim.search or self._claim.exclusive else Pipeline)(context).run()
        except ShuttingDown:
            pass
        except SystemExit:  # A prefork child got SIGTERM itself, as when a whole process group is stopped.
            self._finish(context)
            raise
        finally:
            context.in_flight.abort()
        self._finish(context)

    def _finish(self, context: TaskContext) -> None:
        context.in_flight.abort()
        self._buffer.commit()
        counts = context.in_flight.counts
        capacity = counts["chunks"] * context.planner.spec.max_batch_size
        counts["chunk_room"] = max(counts["chunk_rows"], capacity)
        counts["split_by_shape"] = context.planner.split_by_shape
        context.outcome.counts = dict(+counts)
        self._lease.finish(context.outcome)
