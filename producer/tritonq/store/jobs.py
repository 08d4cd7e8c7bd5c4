"""What a producer asks of the store."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from tritonq.core.errors import (
    IdempotencyConflict,
    InvalidInput,
    JobNotFound,
    QueueFull,
    StoreUnavailable,
    TritonqError,
    UnsupportedFormat,
)
from tritonq.core.settings import ClientSettings
from tritonq.store import payloads
from tritonq.store.connection import Connection
from tritonq.store.scripts import FORMAT, Script, drop_none

_RESERVE = Script("reserve", works_when_full=False)
_SUBMIT = Script("submit", works_when_full=False)
_READ, _LIST = Script("read"), Script("list")
_CANCEL, _RETRY, _DELETE = Script("cancel"), Script("retry"), Script("delete")
_REPLICA_WAIT_MS = 3000

Record = dict[str, Any]
"""A job as it is stored. `docs/stored-format.md` lists the fields."""


@dataclass(slots=True)
class Snapshot:
    """A job at one moment, with a stretch of its output as [cursor before, cursor after, data]."""

    record: Record
    now_ms: int
    detail: str | None
    items: Sequence[Sequence[Any]] = ()

    @property
    def ended(self) -> bool:
        return "finished_at" in self.record


class JobStore:
    def __init__(self, redis: Connection, settings: ClientSettings) -> None:
        self.redis = redis
        self._replicas = settings.wait_for_replicas
        self._limits = drop_none(backlog_jobs=settings.max_backlog_jobs, store_bytes=settings.max_store_bytes)

    def reserve(self, job: Record, *, priority: str, index: bytes) -> str | None:
        """Opens an upload. Returns the id of the job that this one repeats, if there is one."""
        reply = _RESERVE(
            self.redis,
            [index],
            job=job,
            priority=priority,
            fields=job["fields"],
            ttl_ms=payloads.UPLOAD_TTL_MS,
            limits=self._limits,
        )
        answer = orjson.loads(reply)
        return None if answer["outcome"] == "reserved" else _accepted_id(answer, job)

    def submit(self, shared: Record, jobs: Sequence[Record], blobs: Sequence[bytes]) -> Iterator[str]:
        """Yields the id of each job stored, and raises at the first that is refused."""
        wait = [("WAIT", self._replicas, _REPLICA_WAIT_MS)] if self._replicas else []
        args = {"shared": shared, "jobs": jobs, "limits": self._limits, "replicated": bool(wait)}
        try:
            reply, *confirmed = _SUBMIT.followed_by(self.redis, wait, blobs, args)
        except StoreUnavailable as error:
            error.job_id = jobs[0]["id"]
            raise
        answer = orjson.loads(reply)
        yield from answer["ids"]
        if "refused" in answer:
            raise _refusal(answer["refused"], jobs[len(answer["ids"])])
        if confirmed and confirmed[0] < self._replicas:
            raise StoreUnavailable(
                f"{confirmed[0]} of {self._replicas} Redis replicas confirmed the submit, so it runs but "
                "may not survive a failover: mend the replicas, and repeat it under an idempotency_key",
                job_id=answer["ids"][0],
            )

    def read(
        self,
        ids: Sequence[str],
        cursors: Sequence[int] | None = None,
        *,
        holes: bool = False,
        settled: bool = False,
        patience: float | None = None,
    ) -> list[Snapshot | None]:
        """The first of these jobs, as many as fit one reply, each with its output from its cursor on."""
        now, *jobs = _READ(self.redis, (), patience, ids=ids, cursors=cursors, holes=holes, settled=settled)
        return [_snapshot(now, *job) if job[0] else None for job in jobs]

    def glance(
        self, ids: Sequence[str], enclosed: Mapping[str, list[bytes]], *, patience: float | None = None
    ) -> list[Snapshot | None]:
        """As `read` from the start, with no script, but None for each job whose case is not plain.

        Plain are a small result, and a job with no output yet. The latter has no `detail`, and our own time.
        Where the records and results of them all are `enclosed`, nothing is read.
        """
        if all(job_id in enclosed for job_id in ids):
            found = [text for job_id in ids for text in enclosed[job_id]]
        else:
            keys = self.redis.keys(("job", "result"), ids)
            (found,) = self.redis.pipeline([("MGET", *keys)], patience=patience)
        now = int(time.time() * 1000)
        return [
            _at_a_glance(record, result, now)
            for record, result in zip(parse_records(found[::2]), found[1::2], strict=True)
        ]

    def complete(self, snapshot: Snapshot) -> Iterator[tuple[int, int, bytes | None]]:
        """A snapshot's items, with the data that was too large to come along. None is lost data.

        That is fetched an item at a time, so each can use the memory that the last one had.
        """
        job_id = snapshot.record["id"]
        for before, after, data in snapshot.items:
            if data == 1 and "responses" in snapshot.record:
                data = payloads.read_response(self.redis, job_id, before)
            elif data == 1:
                data = payloads.read_piece(self.redis, job_id, before, after)
            yield before, after, data

    def newest(
        self, *, states: Sequence[str], model: str | None, owner: str | None, before: str | None, limit: int
    ) -> list[Snapshot]:
        found: list[Snapshot] = []
        while len(found) < limit:
            now, last, *jobs = _LIST(
                self.redis, states=states, model=model, owner=owner, before=before, limit=limit - len(found)
            )
            found += [_snapshot(now, *job) for job in jobs]
            if last is None:
                break
            before = last.decode()
        return found

    def cancel(self, job_id: str) -> None:
        _CANCEL(self.redis, id=job_id)

    def retry(self, record: Record) -> None:
        reply = _RETRY(self.redis, id=record["id"], run=record["run"], limits=self._limits)
        _accepted_id({"id": record["id"], **orjson.loads(reply)}, record)

    def delete(self, job_id: str) -> None:
        _DELETE(self.redis, id=job_id)


def not_found(job_id: str) -> JobNotFound:
    return JobNotFound(
        f"no job {job_id[:80]!r}: it was never in this namespace, was deleted, or outlived its result_ttl",
        job_id=job_id,
    )


def check_format(record: Record) -> None:
    if record["format"] > FORMAT:
        raise UnsupportedFormat(
            f"job {record.get('id')} is stored in format {record['format']}, and this tritonq reads up to "
            f"format {FORMAT}: upgrade tritonq",
            job_id=record.get("id"),
        )


def parse_records(texts: Sequence[bytes | None]) -> list[Record | None]:
    """Jobs that are alike have the same second line, which is parsed once. So change no nested value."""
    parsed: dict[bytes, Record] = {}

    def parse(text: bytes) -> Record:
        own, _, rest = text.rpartition(b",\n")
        if rest not in parsed:
            parsed[rest] = orjson.loads(b"{" + rest if own else rest)
        return parsed[rest] | orjson.loads(own + b"}") if own else parsed[rest]

    return [parse(text) if text else None for text in texts]


def _at_a_glance(record: Record | None, result: bytes | None, now: int) -> Snapshot | None:
    if record is None or record["format"] > FORMAT:
        return None
    if result is not None:
        return Snapshot(record, now, None, [(0, record["rows"], result)])
    untouched = "finished_at" not in record and not record["done"] and now < record["deadline_at"]
    return Snapshot(record, now, None) if untouched else None


def _snapshot(now: int, record: bytes, detail: bytes | None, items: Sequence[Any] = ()) -> Snapshot:
    return Snapshot(orjson.loads(record), now, detail.decode() if detail else None, items)


def _accepted_id(answer: dict[str, Any], job: Record) -> str:
    if answer["outcome"] != "stored":
        raise _refusal(answer, job)
    job_id: str = answer["id"]
    return job_id


def _refusal(answer: dict[str, Any], job: Record) -> TritonqError:
    match answer["outcome"]:
        case "conflict":
            return IdempotencyConflict(
                f"job {answer['id']} has this idempotency_key, with another model, input or options: "
                "use a new key",
                job_id=answer["id"],
            )
        case "newer":
            return UnsupportedFormat(
                "a newer tritonq stored the job with this idempotency_key: upgrade tritonq",
                job_id=answer["id"],
            )
        case "uneven":
            lengths = ", ".join(f"{name!r} has {rows}" for name, rows in job["lengths"].items())
            return InvalidInput(f"the model takes batches, so all inputs need as many rows, but {lengths}")
        case "too_large":
            return InvalidInput(
                f"the job has {job['bytes']:,} bytes, and this Redis admits {answer['limit']:,} in all: "
                "split the job, or raise Redis's maxmemory or max_store_bytes"
            )
        case "backlog_full":
            return QueueFull(
                f"{answer['limit']:,} jobs are unfinished, the most for this priority: try again shortly, "
                "add workers, or raise max_backlog_jobs",
                retry_after=1,
            )
        case "memory_full":
            return QueueFull(
                f"jobs and results fill the {answer['limit']:,} bytes that Redis admits for this priority: "
                "try again later, lower result_ttl, or raise Redis's maxmemory or max_store_bytes",
                retry_after=5,
            )
    return StoreUnavailable("Redis lost part of the upload, and no job was made: submit it again")
