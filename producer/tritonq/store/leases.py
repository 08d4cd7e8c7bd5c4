"""What a worker does in the store: claim a task, commit its output, and finish it."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct, field, structs
from msgspec.json import decode

from tritonq.core.buffers import BufferList
from tritonq.core.errors import QueueFull
from tritonq.core.record import FORMAT, JobRecord, JobSpan, Pin, Span, decode_record
from tritonq.store.connection import Connection
from tritonq.store.payloads import SMALL_BYTES, RedisPayloads
from tritonq.store.scripts import Script

_CLAIM = Script("tasks/claim", on_demand=("admission", "metrics", "records", "shared_tasks", "states"))
_RENEW, _SPLIT = Script("tasks/renew"), Script("tasks/split")
_COMMIT, _APPEND, _FAIL = Script("tasks/commit"), Script("tasks/append"), Script("tasks/fail")
_FINISH, _GIVE_UP = Script("tasks/finish"), Script("tasks/give_up")
_LOCK_SEQUENCE_ID, _SWEEP = Script("tasks/lock_sequence_id"), Script("system/sweep")
_EXTEND, _SET_LIMIT = Script("tasks/extend"), Script("system/set_limit")


class PendingWork(Struct, gc=False):
    """A job's record, its uncommitted spans in one task, and its input if that is small."""

    record: JobRecord
    spans: list[Span]
    small_input: bytes | None


class ClaimHints(Struct, frozen=True):
    """What a worker has learned about a model, for its claims."""

    shares_requests: bool = False
    """Rows of several jobs will probably go in one request."""
    smallest_cost: float = 1
    """The least part of a permit that a call takes."""
    fill_ms: int = 0
    """How long a shared task may wait for more jobs, while they arrive at least that often."""
    rounds: int = 1
    """How many rounds of calls a task will probably have time for."""


class Claim(Struct):
    """A task, as its worker gets it."""

    model: str
    request: str
    """The options of its jobs, except that each job may have its own parameters."""
    calls: int
    """How many calls the task may have in flight."""
    cost: float
    """How much of a permit each call takes."""
    held: float
    """How many of the model's permits are in use, with this task's."""
    limit: int
    """How many permits the model has in all."""
    is_slice: bool
    """The task holds a part of one large job."""
    exclusive: bool
    """The task has the model to itself, to search for bad rows."""
    attempts: int
    """How often its rows have failed."""
    waiting_for: str
    waited_ms: int
    now_ms: int
    search: str = ""
    """What the task looks for, if it is a search for bad rows."""
    pending: Sequence[PendingWork] = ()


class ResponsePlace(Struct):
    """Which call to Triton a decoupled response came from, and its number within that call, from 0."""

    call: str
    number: int
    final: bool


class EncodedPiece(Struct, gc=False):
    """Output for a span, ready to be committed."""

    span: JobSpan
    data: bytes | BufferList
    blocks: Sequence[tuple[int, int, int]]
    """The input blocks that it came from, each as its number, start and stop."""
    failed: int = 0
    complete: bool = False
    """The span is all of its job."""
    grows: bool = False
    """It takes more room than the input that it frees."""
    response: ResponsePlace | None = None

    @property
    def views(self) -> list[memoryview]:
        return self.data.views if isinstance(self.data, BufferList) else [memoryview(self.data)]


class Retry(Struct):
    """Rows that go into a new task, to be tried again."""

    spans: list[JobSpan]
    detail: str
    attempts: int = 0
    exclusive: bool = False
    delay_ms: int = 0
    waiting_for: str = ""
    """What the rows wait for, if they are not at fault. The new task knows how long that has lasted."""
    may_crash: bool = False
    """The rows may have crashed Triton, so the new task is quarantined."""
    search: str = ""


class TaskOutcome(Struct, omit_defaults=True):
    """What a task reports when it ends."""

    reached_triton: bool = False
    retries: list[Retry] = field(default_factory=list)
    rest: Retry | None = None
    """How all its other uncommitted rows are retried, if not at once. The spans are left empty."""
    counts: dict[str, int] = field(default_factory=dict)
    slice_rows: int | None = None
    """How many rows suit the job's next task."""
    backoff: str | None = None
    """Why no task of this model should start for a moment."""
    quotes_call: bool = False
    """`backoff` has a call's error, which may quote a job's input."""


class Renewal(Struct):
    """A request to extend one lease."""

    task: str
    token: str
    locks: int
    extensions: int
    lease_ms: int
    calls: int | None
    """How many calls the task still needs permits for, or None to keep all."""
    sent: dict[str, int] = field(default_factory=dict)
    unsent: dict[str, int] = field(default_factory=dict)
    """The run of each of its live jobs, by whether Triton has been sent any of the job."""


class ClaimRefused(Exception):
    def __init__(self, reason: str, *, newer_format: bool) -> None:
        super().__init__(reason)
        self.newer_format = newer_format


class LeaseLost(Exception):
    """Another worker has the task now."""


class Lease:
    """One worker's hold on one task. Nothing that it does has any effect once the lease is lost.

    `commit` and `append` return the ids of the jobs that want no more results.
    `holder` is the name of the process's `Lifeline`. The sweeper finds it in the token.
    """

    def __init__(
        self,
        redis: Connection,
        payloads: RedisPayloads,
        task_id: str,
        seconds: float,
        holder: str | None = None,
    ) -> None:
        self.task_id, self.token = task_id, secrets.token_hex(8) + (f"@{holder}" if holder else "")
        self.pin: Pin | None = None
        self._redis, self._payloads, self._ms = redis, payloads, round(seconds * 1000)
        self._locks = self.extensions = 0

    def claim(self, message: str, hints: ClaimHints | None = None) -> Claim:
        while True:
            outcome, *reply = self._run(
                _CLAIM, message=message, lease_ms=self._ms, hints=hints or ClaimHints()
            )
            if outcome == b"claimed":
                claim = decode(reply[0], type=Claim)
                claim.pending = self._pending(*reply[1:])
                return claim
            if outcome != b"filling":
                raise ClaimRefused(reply[0].decode(), newer_format=outcome == b"newer")
            time.sleep(reply[0] / 1000)

    def renewal(self, calls: int | None) -> Renewal:
        return Renewal(self.task_id, self.token, self._locks, self.extensions, self._ms, calls)

    def commit(self, pieces: Sequence[EncodedPiece], busy_ms: int) -> list[str]:
        if large := [piece for piece in pieces if len(piece.data) > SMALL_BYTES]:
            try:
                return self._commit_staged(pieces, large, busy_ms)
            except QueueFull:
                pass  # A full Redis accepts only scripts. Ours fails the jobs whose output does not fit.
        args, blobs = _commit_arguments(pieces)
        return _ended(self._run(_COMMIT, blobs, **args, busy_ms=busy_ms))

    def append(self, responses: Sequence[EncodedPiece], busy_ms: int) -> list[str]:
        args, blobs = _commit_arguments(responses)
        grown = args["grown_bytes"]
        return _ended(self._run(_APPEND, blobs, responses=args["pieces"], grown_bytes=grown, busy_ms=busy_ms))

    def fail(self, runs: Mapping[str, int], code: str, message: str, row: int | None = None) -> int:
        """Fails jobs, given as the run of each id. Returns how many of them were still live."""
        return int(self._run(_FAIL, runs=runs, code=code, message=message, row=row))

    def extend(self, claim: Claim, rows: int, calls: int) -> tuple[Span, Claim] | None:
        """Asks for more rows of a slice's job, with `calls` in flight. Returns them and the new claim."""
        if reply := self._run(_EXTEND, rows=rows, calls=calls):
            span, changes = decode(reply, type=tuple[Span, dict[str, Any]])
            self.extensions += 1
            return span, structs.replace(claim, **changes)
        return None

    def split_task(self, keep: Sequence[JobSpan], slice_rows: int | None, calls: int) -> None:
        """Hands all of the task's rows except `keep` to other workers."""
        self._run(_SPLIT, keep=keep, slice_rows=slice_rows, calls=calls)

    def lock_sequence_id(self, sequence_id: str) -> bool:
        locked = bool(self._run(_LOCK_SEQUENCE_ID, sequence_id=sequence_id))
        self._locks += locked
        return locked

    def finish(self, outcome: TaskOutcome | None = None) -> None:
        self._run(_FINISH, outcome=outcome or TaskOutcome())

    def give_up(self, message: str, cause: str, code: str) -> None:
        """Hands the task back at once. If that keeps happening, its job fails with `code`."""
        self._run(_GIVE_UP, message=message, cause=cause, code=code)

    def _commit_staged(
        self, pieces: Sequence[EncodedPiece], large: Sequence[EncodedPiece], busy_ms: int
    ) -> list[str]:
        """Commits in a transaction that first writes the `large` pieces, so that they bypass Lua."""
        stage = [self._payloads.stage_piece(each.span.job, each.span.start, each.views) for each in large]
        args, blobs = _commit_arguments(pieces, largest_blob=SMALL_BYTES)
        commit = _COMMIT.command(self._redis, blobs, **self._args(**args, busy_ms=busy_ms))
        *_, replies = _COMMIT.send(self._redis, [("MULTI",), *stage, commit, ("EXEC",)])
        return _ended(replies[-1])

    def _pending(self, span_texts: list[bytes], stored: list[bytes | None] | None) -> list[PendingWork]:
        spans = [text.decode().split() for text in span_texts]
        if stored is None:
            keys = self._redis.keys(("job", "input"), {span[0]: None for span in spans})
            stored = self._redis.execute("MGET", *keys) if keys else []
        jobs = {
            record.id: PendingWork(record, [], small_input)
            for text, small_input in zip(stored[::2], stored[1::2], strict=True)
            if text and (record := decode_record(text)).format <= FORMAT and not record.ended
        }
        for job_id, run, start, stop in spans:
            if (job := jobs.get(job_id)) and job.record.run == int(run):
                job.spans.extend(_gaps(job.record.committed, int(start), int(stop)))
        return [job for job in jobs.values() if job.spans]

    def _run(self, script: Script, blobs: Sequence[bytes] = (), /, **args: Any) -> Any:
        return script(self._redis, blobs, **self._args(**args))

    def _args(self, **more: Any) -> dict[str, Any]:
        held = {"locks": self._locks, "extensions": self.extensions}
        return {"task": self.task_id, "token": self.token, "pin": self.pin, **held, **more}


def renew(redis: Connection, renewals: Sequence[Renewal]) -> list[set[str] | None]:
    """Returns for each lease the ids of the jobs that want no more results, or None if it is lost."""
    return [None if ended is None else set(_ended(ended)) for ended in _RENEW(redis, (), 0, leases=renewals)]


def set_limit(redis: Connection, model: str, wanted: int, *, measured_at: int) -> None:
    """Changes a model's number of permits, given the number under which the change was worked out."""
    _SET_LIMIT(redis, (), 0, model=model, wanted=wanted, measured_at=measured_at)


def sweep(redis: Connection) -> tuple[int, int]:
    """Does whatever is due. Returns how many tasks were rescued, and how many messages were sent again."""
    rescued, resent = _SWEEP(redis, (), 0)
    return rescued, resent


def _gaps(committed: Sequence[Span], start: int, stop: int) -> Iterator[Span]:
    for begin, end in committed:
        if start < min(begin, stop):
            yield start, min(begin, stop)
        start = max(start, end)
    if start < stop:
        yield start, stop


def _commit_arguments(
    encoded: Sequence[EncodedPiece], largest_blob: float = float("inf")
) -> tuple[dict[str, Any], list[bytes]]:
    """Returns the arguments `results`, `pieces` and `grown_bytes` of `commit.lua`, and their blobs."""
    names = ("run", "start", "stop", "failed", "grows")
    groups: dict[tuple[Any, ...], dict[str, int]] = defaultdict(dict)
    pieces, blobs = [], []
    for each in encoded:
        job, run, start, stop = each.span
        rows = run, start, stop, each.failed, each.grows
        if has_blob := len(each.data) <= largest_blob:
            blobs.append(bytes(each.data))
        if each.complete and len(each.data) <= SMALL_BYTES and not each.response:
            groups[rows][job] = len(blobs)
        else:
            blob = has_blob and len(blobs)
            own = {"job": job, "blocks": each.blocks, "blob": blob, "response": each.response}
            pieces.append(dict(zip(names, rows, strict=True), **own))
    results = [
        dict(zip(names, rows, strict=True), ids=[*numbers], blobs=[*numbers.values()])
        for rows, numbers in groups.items()
    ]
    grown_bytes = sum([len(each.data) for each in encoded if each.grows or each.response])
    return {"results": results, "pieces": pieces, "grown_bytes": grown_bytes}, blobs


def _ended(reply: list[bytes] | None) -> list[str]:
    if reply is None:
        raise LeaseLost
    return [job.decode() for job in reply]
