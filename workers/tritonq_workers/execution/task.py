"""Runs one task: claim it, find its model, work through its chunks, and hand back what is left."""

from __future__ import annotations

import logging
import time
from typing import Any

from tritonq.core.errors import StoreUnavailable
from tritonq.core.options import Request
from tritonq.store import catalog, payloads
from tritonq.store.leases import Lease, LeaseLost, Member, Owed, Pin
from tritonq.store.scripts import drop_none
from tritonq_workers.background.heartbeat import Holding
from tritonq_workers.execution.bad_rows import Inquiry
from tritonq_workers.execution.calls import Route
from tritonq_workers.execution.context import Claim, Work
from tritonq_workers.execution.in_flight import Flight, Leaving
from tritonq_workers.execution.pipeline import Pipeline
from tritonq_workers.execution.result_buffer import Ledger
from tritonq_workers.execution.runtime import Runtime
from tritonq_workers.execution.tracing import task_span
from tritonq_workers.logs import log_context
from tritonq_workers.planning.chunks import Job
from tritonq_workers.planning.conform import Refusal
from tritonq_workers.planning.planner import Planner
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.grpc import wire
from tritonq_workers.triton.pool import Unavailable, VersionMissing

_log = logging.getLogger(__name__)
Summary = dict[str, Any]
"""What Flower shows as the task's result."""


class JobsFailed(Exception):
    """Marks the Celery task as failed. The jobs' own records already say so."""


def run_task(runtime: Runtime, task_id: str, message_id: str) -> Summary:
    lease = Lease(runtime.redis, task_id, runtime.settings.lease_seconds)
    asked_at = time.monotonic()
    answer, owed = lease.claim(message_id)
    if "refused" in answer:
        if answer.get("newer"):
            _log.warning(answer["refused"], extra={"task": message_id})
        return {"skipped": answer["refused"]}
    if not owed:
        lease.finish()
        return {"skipped": "its jobs have ended"}
    clock_offset = asked_at - answer.pop("now_ms") / 1000
    claim = Claim(jobs=[_job(each, clock_offset) for each in owed], **answer)
    holding = Holding(lease, claim.jobs, claim.permits, runtime.is_leaving)
    context = log_context(task=message_id, model=claim.model, jobs=[job.id for job in claim.jobs])
    with context, runtime.heartbeat.keeping(holding):
        task = _Task(runtime, claim, holding)
        try:
            summary = task.run()
        except (LeaseLost, StoreUnavailable) as error:
            _log.warning("left the task to the sweeper: %s", str(error) or "its lease is lost")
            return {"skipped": "the lease is lost"}
        except Exception as error:
            lease.give_up(f"the worker raised {type(error).__name__}")
            raise
        rows = task.ledger.rows
        summary |= {"rows": rows, "rows_per_s": round(rows / (time.monotonic() - asked_at), 1)}
        _log.info("task done: %s", summary)
    if task.ledger.failures:
        raise JobsFailed(f"{task.ledger.failures[0]} {summary}")
    return summary


class _Task:
    def __init__(self, runtime: Runtime, claim: Claim, holding: Holding) -> None:
        self._runtime, self._claim, self._holding, self._lease = runtime, claim, holding, holding.lease
        self._request = Request.decode(claim.request)
        self._settings = runtime.settings.of_model(claim.model)
        self._fleet = runtime.fleets.of(claim.model)
        self._pin = claim.jobs[0].pin
        # A task runs one version. Jobs that are pinned otherwise are handed back at its end.
        self._jobs = [job for job in claim.jobs if job.pin == self._pin]
        self.ledger = Ledger(self._lease, claim.jobs)

    def run(self) -> Summary:
        summary: Summary = {"jobs": len(self._jobs)}
        version = self._pin.version if self._pin else self._request.version
        try:
            spec = self._resolve(version)
        except Unavailable as why:
            self._lease.finish(pause=str(why))
            return summary | {"waiting": str(why)}
        except VersionMissing as why:
            self._await_version(str(version), str(why))
            return summary | {"waiting": str(why)}
        except Refusal as refusal:
            self.ledger.fail(self._jobs, refusal.code, str(refusal))
            self._lease.finish(reached=True)
            return summary
        with task_span(spec, self._jobs) as trace_headers:
            work = self._prepare(spec, trace_headers)
            self._do(work)
        waiting = work.pause or next((setback.detail for setback in work.setbacks), None)
        return summary | drop_none(version=spec.version, waiting=waiting)

    def _resolve(self, version: str | None) -> ModelSpec:
        model = self._claim.model
        try:
            return self._fleet.resolve(model, version, load=self._settings.load_on_demand)
        except Refusal as unknown:
            away = [replica.address for replica in self._fleet.replicas if replica.problem]
            if away and catalog.has_model(self._runtime.redis, model):
                raise Unavailable(
                    f"Triton is unavailable at {', '.join(away)}, and no other has the model"
                ) from None
            if self._pin:
                raise VersionMissing(str(unknown)) from None
            raise

    def _await_version(self, version: str, why: str) -> None:
        if not (self._pin or self._fleet.knows(self._claim.model, version)):
            self.ledger.fail(self._jobs, "model_not_found", why)
        elif self._claim.waited_ms_for("version") >= 1000 * self._settings.version_grace:
            remedy = "submit the job again, and let the model's version_policy keep old versions loaded"
            self.ledger.fail(self._jobs, "version_gone", f"{why}: {remedy}")
        members = [Member(job.id, job.run, *span) for job in self._jobs for span in job.spans]
        self._lease.finish(setbacks=[self._claim.waiting(members, "version", why)], reached=True)

    def _prepare(self, spec: ModelSpec, trace_headers: dict[str, str]) -> Work:
        pin = self._lease.pin = self._pin or Pin(spec.version, self._settings.group_by_length)
        parameters = {**self._request.parameters, **_scheduling(self._settings)}
        head = wire.request_head(spec.name, spec.version, self._request.outputs, parameters)
        route = Route(spec, head, tuple(trace_headers.items()), self._holding.inbox)
        settings = self._settings
        if not spec.max_batch_size:
            declared = self._runtime.settings.declared_batch_size(spec.name)
            settings = settings.model_copy(update={"batch_size": declared})
        planner = Planner(spec, self._request, settings, pin.sorted, self._read)
        flight = Flight(route, self._fleet, self._holding, self.ledger)
        return Work(self._claim, self._jobs, self._holding, planner, flight, self.ledger)

    def _do(self, work: Work) -> None:
        try:
            (Inquiry if self._claim.alone else Pipeline)(work).run()
        except Leaving:
            pass
        except SystemExit:  # A prefork child got SIGTERM itself, as when a whole process group is stopped.
            work.flight.abort()
            self._finish(work)
            raise
        finally:
            work.flight.abort()
        self._finish(work)

    def _finish(self, work: Work) -> None:
        self.ledger.commit()
        counts = work.flight.counts
        counts["chunk_room"] = max(counts["chunk_rows"], counts["chunks"] * work.planner.spec.max_batch_size)
        self._lease.finish(
            setbacks=work.setbacks,
            counts=+counts,
            pace=work.pace,
            limit=work.limit,
            pause=work.pause,
            reached=True,
        )

    def _read(self, job: Job, field: int | str) -> bytes | None:
        return (field == 0 and job.small_input) or payloads.read_input(self._runtime.redis, job.id, field)


def _job(owed: Owed, clock_offset: float) -> Job:
    record = owed.record
    return Job(
        id=record["id"],
        run=record["run"],
        rows=record["rows"],
        bytes=record["bytes"],
        blocks=record["blocks"],
        spans=owed.spans,
        deadline=clock_offset + record["deadline_at"] / 1000,
        rows_failed=record["rows_failed"],
        pin=Pin(**record["pin"]) if "pin" in record else None,
        pace=record.get("pace"),
        lengths=record.get("lengths"),
        sequences=record.get("sequences", 0),
        witness=record.get("witness"),
        trace=record.get("trace"),
        small_input=owed.block,
    )


def _scheduling(settings: ModelSettings) -> dict[str, int]:
    """The request parameters that Triton's own scheduler reads. Its timeout is in microseconds."""
    timeout = settings.triton_queue_timeout
    return drop_none(priority=settings.triton_priority or None, timeout=timeout and round(1e6 * timeout))
