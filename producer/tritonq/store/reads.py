"""Reads jobs and their output."""

import time
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec.json import decode

from tritonq.core.codec import OutputItem, Piece, Unreadable
from tritonq.core.errors import InvalidSettings, JobNotFound, UnsupportedFormat
from tritonq.core.record import FORMAT, Estimates, JobRecord, Snapshot, decode_record
from tritonq.core.status import JobStatus
from tritonq.store.connection import Connection
from tritonq.store.objects.references import is_reference
from tritonq.store.objects.storage import StorageRefused
from tritonq.store.objects.store import ObjectStore, Payload
from tritonq.store.payloads import RedisPayloads
from tritonq.store.scripts import Script

_READ, _STATUS = Script("jobs/read"), Script("jobs/status")
MISSING = "it is missing"
_StoredItem = tuple[int, int, bytes | None] | tuple[int, int, bytes | None, bytes | None]
_When = Literal["never", "at_end", "always"]


class ReadMode(NamedTuple):
    """When a read includes a job's pieces, and when a decoupled job's responses."""

    pieces: _When = "never"
    responses: _When = "never"
    skip_gaps: bool = False
    """Go on past rows that are not committed."""


class JobReads:
    """Reads the jobs of one tenant, or of all."""

    def __init__(
        self, redis: Connection, payloads: RedisPayloads, objects: ObjectStore, tenant: str | None = None
    ) -> None:
        self.redis, self._payloads, self._objects, self._tenant = redis, payloads, objects, tenant

    def get(self, job_id: str) -> Snapshot:
        return self.check(job_id, self.read({job_id: 0}, ReadMode())[job_id])

    def status(self, job_id: str, patience: float | None = None) -> JobStatus:
        """Returns the job's status with its estimates, which no other read pays for."""
        now, text, detail, estimates = _STATUS(self.redis, (), patience, id=job_id)
        snapshot = self.check(job_id, text and _snapshot(now, text, detail))
        return snapshot.status(decode(estimates, type=Estimates))

    def check(self, job_id: str, snapshot: Snapshot | None) -> Snapshot:
        """Returns the snapshot if the job exists for this tenant, in a format that this release knows."""
        if snapshot is None or snapshot.record.upload or self._tenant not in (None, snapshot.record.tenant):
            raise not_found(job_id)
        if snapshot.record.format > FORMAT:
            raise UnsupportedFormat(
                f"job {job_id} is stored in format {snapshot.record.format}, and this tritonq reads up to "
                f"format {FORMAT}: upgrade tritonq",
                job_id=job_id,
            )
        if snapshot.refusal:
            raise snapshot.refusal
        return snapshot

    def read(
        self, cursors: Mapping[str, int], mode: ReadMode, patience: float | None = None
    ) -> dict[str, Snapshot | None]:
        """Reads as many of these jobs as fit in one reply, each with its output from its cursor on."""
        args = {"ids": [*cursors], "cursors": [*cursors.values()], **mode._asdict()}
        now, *replies = _READ(self.redis, (), patience, **args)
        return {
            job_id: text and self._load(_snapshot(now, text, detail, stamp), cursor, items, mode)
            for (job_id, cursor), (text, detail, items, stamp) in zip(cursors.items(), replies, strict=False)
        }

    def read_small(
        self, ids: Sequence[str], inline_results: Mapping[str, list[bytes]], patience: float | None = None
    ) -> dict[str, Snapshot | None]:
        """A faster `read` from the start, which runs no script.

        It returns only the jobs with a readable small result, or no output yet. `detail` is not filled in.
        """
        if all(job_id in inline_results for job_id in ids):
            texts = [text for job_id in ids for text in inline_results[job_id]]
        else:
            texts = self.redis.execute("MGET", *self.redis.keys(("job", "result"), ids), patience=patience)
        now = int(time.time() * 1000)
        found: dict[str, Snapshot | None] = {}
        for job_id, text, result in zip(ids, texts[::2], texts[1::2], strict=True):
            if text and (record := decode_record(text)).format <= FORMAT:
                if result is not None and not is_reference(result):
                    try:
                        item = OutputItem(0, record.rows, Piece.decode(result))
                    except Unreadable:
                        continue  # `read` then reports the loss.
                    found[job_id] = Snapshot(record, now, items=[item], cursor=record.rows)
                elif not (record.ended or record.done or record.responses) and now < record.deadline_at:
                    found[job_id] = Snapshot(record, now)
        return found

    def piece_start(self, job_id: str, position: int) -> int:
        """Returns the start of the last piece that starts at or before a position, or 0."""
        key, cursor, best = self.redis.key("output", job_id), b"0", 0
        while True:
            cursor, found = self.redis.execute("HSCAN", key, cursor, "MATCH", "stop:*", "COUNT", 1000)
            starts = (int(field.removeprefix(b"stop:")) for field in found[::2])
            best = max([best, *(start for start in starts if start <= position)])
            if cursor == b"0":
                return best

    def _load(
        self, snapshot: Snapshot, cursor: int, stored: Sequence[_StoredItem], mode: ReadMode
    ) -> Snapshot:
        """Adds the stored items to a snapshot, up to the first that cannot be read."""
        try:
            self._add_items(snapshot, cursor, stored)
        except (InvalidSettings, StorageRefused) as refusal:  # Other jobs in the same read may be fine.
            snapshot.refusal = refusal
        else:
            snapshot.has_more = bool(stored) and _has_output_from(snapshot.record, snapshot.cursor, mode)
        return snapshot

    def _add_items(self, snapshot: Snapshot, cursor: int, stored: Sequence[_StoredItem]) -> None:
        record, items = snapshot.record, []
        values: Sequence[Payload] = [item[2] for item in stored]
        if record.payload and not record.responses:
            values = self._objects.resolve(record, [item[2] for item in stored])
        for (start, stop, _, *more), data in zip(stored, values, strict=True):
            stamp = _text(more[0]) if more else ""
            try:
                if item := self._item(record, start, stop, data, stamp):
                    items.append(item)
            except Unreadable as why:
                cursor, snapshot.loss = start, str(why)
                break
            cursor, snapshot.stamp = stop, stamp
        snapshot.items, snapshot.cursor = items, cursor

    def _item(self, record: JobRecord, start: int, stop: int, data: Payload, stamp: str) -> OutputItem | None:
        if data is None and record.responses:
            data = self._payloads.read_response(record.id, start)
        elif data is None:
            data = self._payloads.read_piece(record.id, start, stop)
        data = _required(data)
        if not record.responses:
            return OutputItem(start, stop, Piece.decode(data))
        if not data:
            return None  # The row was retried, so this response was blanked.
        attempt, _, stored = bytes(data).split(b",", 2)
        piece = _required(*self._objects.resolve(record, [stored])) if record.payload else stored
        return OutputItem(start, stop, Piece.decode(piece), int(attempt), stamp)


def _has_output_from(record: JobRecord, cursor: int, mode: ReadMode) -> bool:
    """Returns whether a read from `cursor` on would find an item."""
    spans = [(0, record.responses)] if record.responses else record.committed
    return any(cursor < stop and (start <= cursor or mode.skip_gaps) for start, stop in spans)


def _required(data: Payload) -> bytes | memoryview:
    if data is None or isinstance(data, Unreadable):
        raise data or Unreadable(MISSING)
    return data


def not_found(job_id: str) -> JobNotFound:
    why = "it was never in this namespace, was deleted, or outlived its result_ttl"
    return JobNotFound(f"no job {job_id[:80]!r}: {why}", job_id=job_id)


def _snapshot(now: int, record: bytes, detail: bytes | None, stamp: bytes | None = None) -> Snapshot:
    return Snapshot(decode_record(record), now, _text(detail) or None, stamp_before=_text(stamp))


def _text(data: bytes | None) -> str:
    return data.decode() if data else ""
