"""Everything that the sync and async clients do, but for how they wait."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tritonq.client.collecting import ResultReader
from tritonq.client.reader import visible
from tritonq.client.steps import Steps
from tritonq.client.submit import Submission
from tritonq.core.errors import InvalidInput, StoreUnavailable, TritonqError
from tritonq.core.options import text, timeout_seconds, whole_number
from tritonq.core.per_process import PerProcess
from tritonq.core.results import Result
from tritonq.core.settings import ClientSettings
from tritonq.core.status import JobState, JobStatus, to_status
from tritonq.store import catalog
from tritonq.store.connection import Connection
from tritonq.store.events import Events
from tritonq.store.jobs import JobStore, Snapshot, not_found
from tritonq.store.scripts import drop_none

J = TypeVar("J")
_INFER_RESULT_TTL = 60


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A model as the workers last saw it. `config` and `metadata` are in Triton's own JSON form."""

    name: str
    ready: bool
    versions: list[str]
    config: dict[str, Any]
    metadata: dict[str, Any]


class JobService:
    def __init__(self, redis_url: str | None, arguments: Mapping[str, Any]) -> None:
        self.settings = ClientSettings.load(**drop_none(redis_url=redis_url), **arguments)
        self.redis = redis = Connection(self.settings)
        self.store = JobStore(redis, self.settings)
        self._events = PerProcess(lambda: Events(redis))
        self._owner: str | None = None

    def for_tenant(self, owner: str) -> JobService:
        """A view on the same connections that sees only the jobs, and the idempotency keys, of `owner`."""
        view = copy.copy(self)
        view._owner = owner
        return view

    def submit(self, model: str, inputs: object, options: Mapping[str, Any]) -> str:
        submission = Submission(self.settings, model, options, self._owner)
        self._events.get().expect(submission.add(inputs))
        (job_id,) = submission.store(self.store)
        return job_id

    def submit_many(
        self, model: str, list_of_inputs: object, options: Mapping[str, Any], handle: Callable[[str], J]
    ) -> list[J]:
        submission = Submission(self.settings, model, options, self._owner)
        submission.add_many(list_of_inputs)
        accepted: list[J] = []
        try:
            accepted.extend(map(handle, submission.store(self.store)))
        except TritonqError as error:
            error.accepted = accepted
            raise
        return accepted

    def infer(self, model: str, inputs: object, timeout: object, options: Mapping[str, Any]) -> Steps[Result]:
        if timeout is not None and options.get("deadline") is not None:
            raise InvalidInput("infer's timeout is the job's deadline: pass only one of the two")
        defaults = {"result_ttl": _INFER_RESULT_TTL, "deadline": timeout}
        job_id = self.submit(model, inputs, defaults | drop_none(**options))
        wanted = True
        try:
            # The job's deadline ends the wait. The margin only bounds it while Redis is away.
            margin = None if timeout is None else timeout_seconds(timeout) + self.settings.redis_patience
            for step in self.reader(margin).result(job_id):
                wanted = not isinstance(step, Result)
                yield step
        finally:
            if wanted:
                with contextlib.suppress(StoreUnavailable):
                    self.store.cancel(job_id)

    def reader(self, timeout: object) -> ResultReader:
        return ResultReader(self.store, self._events.get(), self._owner, timeout)

    def snapshot(self, job_id: str) -> Snapshot:
        return visible(self.store.read([job_id])[0], job_id, self._owner)

    def status(self, job_id: str) -> JobStatus:
        return to_status(self.snapshot(job_id))

    def jobs(self, state: str | None, model: str | None, limit: int, after: str | None) -> list[JobStatus]:
        states = [str(each) for each in JobState]
        if state is not None and state not in states:
            raise InvalidInput(f"state must be one of {', '.join(states)}, not {state!r:.80}")
        found = self.store.newest(
            states=states if state is None else [state],
            model=None if model is None else text("model", model),
            owner=self._owner,
            before=None if after is None else text("after (the id of the last job listed)", after),
            limit=whole_number("limit", limit),
        )
        return [to_status(snapshot) for snapshot in found]

    def cancel(self, job_id: str) -> JobStatus:
        self.snapshot(job_id)
        self.store.cancel(job_id)
        return self.status(job_id)

    def retry(self, job_id: str) -> JobStatus:
        self.store.retry(self.snapshot(job_id).record)
        return self.status(job_id)

    def delete(self, job_id: str) -> None:
        self.snapshot(job_id)
        self.store.delete(job_id)

    def models(self) -> list[ModelInfo]:
        return [
            ModelInfo(
                name=name, **{field: about[field] for field in ("ready", "versions", "config", "metadata")}
            )
            for name, about in sorted(catalog.models(self.redis).items())
        ]

    def close(self) -> None:
        if events := self._events.take():
            events.close()
        self.redis.close()


def checked_id(job: object) -> str:
    """The id of a job, given as itself or as its id."""
    job_id = getattr(job, "id", job)
    if not isinstance(job_id, str):
        raise InvalidInput(f"a job's id is a str, not a {type(job_id).__name__}")
    if not job_id.isprintable():
        raise not_found(job_id)
    return job_id


def checked_ids(jobs: object) -> list[str]:
    if isinstance(jobs, str) or not isinstance(jobs, Iterable):
        raise InvalidInput("results takes a list of jobs or of their ids")
    return [checked_id(job) for job in jobs]
