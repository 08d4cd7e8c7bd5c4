"""What a worker asks of the store."""

from __future__ import annotations

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from tritonq.core.errors import QueueFull
from tritonq.store import payloads
from tritonq.store.connection import Connection
from tritonq.store.jobs import parse_records
from tritonq.store.scripts import FORMAT, Script

_CLAIM, _RENEW, _FINISH, _SWEEP = Script("claim"), Script("renew"), Script("finish"), Script("sweep")
_COMMIT, _APPEND, _FAIL = Script("commit"), Script("append"), Script("fail")
_SHARE, _TAKE_TURNS = Script("share"), Script("take_turns")
_FILLING_SECONDS = 0.004
_ROWS = ("run", "start", "stop", "failed", "grows")


class Member(NamedTuple):
    """A span of positions in one run of a job."""

    job: str
    run: int
    start: int
    stop: int


class Owed(NamedTuple):
    """A job's record, the uncommitted spans that a task has of it, and its input if that is small."""

    record: dict[str, Any]
    spans: list[tuple[int, int]]
    block: bytes | None


class Pin(NamedTuple):
    """What all the tasks of a job must agree on: the model version, and the order that positions count in."""

    version: str
    sorted: bool


@dataclass(slots=True)
class Finished:
    """Encoded output for a span. `blocks` are the input blocks it came from, as (number, start, stop)."""

    member: Member
    data: bytes
    blocks: Sequence[tuple[int, int, int]]
    failed: int = 0
    complete: bool = False
    """The span is all of its job."""
    grows: bool = False
    """It takes more room than the input that it frees."""
    response: Mapping[str, Any] | None = None
    """For a decoupled model: `call`, `index` and `final`, as `append.lua` describes them."""


@dataclass(frozen=True)
class Setback:
    """Rows that go into a task of their own, to be tried again."""

    members: Sequence[Member]
    detail: str
    strikes: int = 0
    alone: bool = False
    delay_ms: int = 0
    waiting_for: str = ""
    """Set where the rows are not at fault. The new task knows how long it has waited for that."""
    suspect: bool = False
    """They may have crashed Triton, so they run apart from other suspects, whatever their model."""


class LeaseLost(Exception):
    """Another worker has the task now."""


class Lease:
    """One worker's claim on one task. Nothing it does has any effect once the lease is lost."""

    def __init__(self, redis: Connection, task: str, seconds: float) -> None:
        self.task = task
        self.token = secrets.token_hex(8)
        self.pin: Pin | None = None
        self._redis = redis
        self._ms = round(seconds * 1000)

    def claim(self, message: str) -> tuple[dict[str, Any], list[Owed]]:
        """The JSON of `claim.lua`, and the jobs that still want something of this task."""
        while True:
            answer, *found = _CLAIM(self._redis, **self._args(message=message, lease_ms=self._ms))
            claim = orjson.loads(answer)
            if "filling" not in claim:
                return claim, self._owed(*found) if found else []
            time.sleep(_FILLING_SECONDS)

    def renew(self, permits: int, jobs: Sequence[str], run: int) -> list[str]:
        """Returns the jobs that want no more results."""
        args = self._args(lease_ms=self._ms, permits=permits, jobs=jobs, run=run)
        return _ended(_RENEW(self._redis, (), 0, **args))

    def commit(self, pieces: Sequence[Finished], busy_ms: int) -> list[str]:
        """Returns the jobs that want no more results, among those that could give more."""
        large = [piece for piece in pieces if len(piece.data) > payloads.LUA_BYTES]
        if large:
            place = [payloads.place_piece(self._redis, p.member.job, p.member.start, p.data) for p in large]
            rows, blobs = _describe(pieces, inline_up_to=payloads.LUA_BYTES)
            commit = _COMMIT.in_transaction(self._redis, blobs, **self._args(**rows, busy_ms=busy_ms))
            try:
                return _ended(self._redis.transaction([*place, commit])[-1])
            except QueueFull:
                pass  # A full Redis takes writes only from a script, which then decides who may go on.
        rows, blobs = _describe(pieces)
        return _ended(_COMMIT(self._redis, blobs, **self._args(**rows, busy_ms=busy_ms)))

    def append(self, responses: Sequence[Finished], busy_ms: int) -> list[str]:
        """Returns the jobs that want no more results."""
        rows, blobs = _describe(responses)
        return _ended(_APPEND(self._redis, blobs, **self._args(responses=rows["pieces"], busy_ms=busy_ms)))

    def fail(self, jobs: Sequence[tuple[str, int]], code: str, message: str) -> None:
        failures = [{"job": job, "run": run, "code": code, "message": message} for job, run in jobs]
        _FAIL(self._redis, **self._args(failures=failures))

    def share(self, keep: Sequence[Member], *, pace: int | None, permits: int) -> None:
        _SHARE(self._redis, **self._args(keep=keep, pace=pace, permits=permits))

    def take_turns(self, labels: Sequence[str]) -> set[str]:
        return {label.decode() for label in _TAKE_TURNS(self._redis, **self._args(labels=labels))}

    def finish(
        self,
        *,
        setbacks: Sequence[Setback] = (),
        counts: Mapping[str, int] | None = None,
        pace: int | None = None,
        limit: int | None = None,
        pause: str | None = None,
        reached: bool = False,
    ) -> None:
        args = self._args(setbacks=[vars(setback) for setback in setbacks], counts=counts or {})
        _FINISH(self._redis, **args, pace=pace, limit=limit, pause=pause, reached=reached)

    def give_up(self, cause: str) -> None:
        """Counts as a lost worker, without the wait for the lease to run out."""
        _FINISH(self._redis, **self._args(broke=cause))

    def _owed(self, members: list[bytes], stored: list[bytes | None] | None) -> list[Owed]:
        spans = [member.decode().split() for member in members]
        if stored is None:
            keys = self._redis.keys(("job", "input"), {span[0]: None for span in spans})
            stored = self._redis.execute("MGET", *keys) if keys else []
        jobs = {
            record["id"]: Owed(record, [], block)
            for record, block in zip(parse_records(stored[::2]), stored[1::2], strict=True)
            if record and record["format"] <= FORMAT and "finished_at" not in record
        }
        for job_id, run, start, stop in spans:
            if (job := jobs.get(job_id)) and job.record["run"] == int(run):
                job.spans.extend(_gaps(job.record["done"], int(start), int(stop)))
        return [job for job in jobs.values() if job.spans]

    def _args(self, **more: Any) -> dict[str, Any]:
        return {"task": self.task, "token": self.token, "pin": self.pin and self.pin._asdict(), **more}


def sweep(redis: Connection) -> tuple[int, int]:
    """Does whatever is due. Returns how many tasks were rescued, and how many messages sent again."""
    rescued, resent = _SWEEP(redis, (), 0)
    return rescued, resent


def _gaps(done: Sequence[Sequence[int]], start: int, stop: int) -> Iterator[tuple[int, int]]:
    for begin, end in done:
        if start < min(begin, stop):
            yield start, min(begin, stop)
        start = max(start, end)
    if start < stop:
        yield start, stop


def _describe(
    finished: Sequence[Finished], inline_up_to: float = float("inf")
) -> tuple[dict[str, list[dict[str, Any]]], list[bytes]]:
    """The `results` and `pieces` of `commit.lua`, and their blobs."""
    alike: dict[tuple[Any, ...], dict[str, int]] = defaultdict(dict)
    pieces, blobs = [], []
    for each in finished:
        job, run, start, stop = each.member
        rows = run, start, stop, each.failed, each.grows
        if inline := len(each.data) <= inline_up_to:
            blobs.append(each.data)
        if each.complete and len(each.data) <= payloads.LUA_BYTES and not each.response:
            alike[rows][job] = len(blobs)
        else:
            piece = {
                "job": job,
                "blocks": each.blocks,
                "blob": inline and len(blobs),
                **(each.response or {}),
            }
            pieces.append(dict(zip(_ROWS, rows, strict=True), **piece))
    results = [
        dict(zip(_ROWS, rows, strict=True), jobs=[*jobs], blobs=[*jobs.values()])
        for rows, jobs in alike.items()
    ]
    return {"results": results, "pieces": pieces}, blobs


def _ended(reply: list[bytes] | None) -> list[str]:
    if reply is None:
        raise LeaseLost
    return [job.decode() for job in reply]
