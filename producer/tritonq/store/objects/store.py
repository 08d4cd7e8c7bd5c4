"""Writes payloads to objects and reads them back, checked against their references."""

import secrets
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from tritonq.core.backoff import backoff
from tritonq.core.buffers import BufferList
from tritonq.core.codec import Unreadable
from tritonq.core.errors import InvalidSettings, StoreUnavailable
from tritonq.core.payload_url import PayloadUrl
from tritonq.core.per_process import PerProcess
from tritonq.core.record import JobRecord
from tritonq.core.settings import MIB, ClientSettings
from tritonq.store.connection import Connection
from tritonq.store.objects.folder import Folder
from tritonq.store.objects.references import JOB_ID, Reference, is_reference
from tritonq.store.objects.storage import Storage, StorageDown
from tritonq.store.objects.threads import SLOW_SECONDS, StorageThreads
from tritonq.store.scripts import Script

T = TypeVar("T")
Buffers = Sequence[Any]
"""One block or piece, in parts."""
Payload = bytes | memoryview | Unreadable | None
"""A block or a piece, or why it is lost, or None if Redis has nothing in its place."""
OBJECT_BYTES = 8 * MIB
_WATCH = Script("system/watch_objects")
_UPLOADS_AT_ONCE = 3
_LONGEST_SILENCE = 30.0


class ObjectStore:
    """The payload store of one process. Without a `payload_url`, it can only say that it is missing."""

    def __init__(self, redis: Connection, settings: ClientSettings) -> None:
        url = PayloadUrl.parse(settings.payload_url) if settings.payload_url else None
        self.url = str(url) if url else None
        self._redis, self._patience = redis, settings.redis_patience
        self._threads = PerProcess(StorageThreads)
        self.on_slow: Callable[[], object] = lambda: None
        """Is called now and then on a thread that waits for the store."""
        self._is_prepared = False
        if url:
            self._new_hash, self._storage = _open(url, settings.namespace)

    @property
    def storage(self) -> Storage:
        return self._storage.get()

    def check_job(self, record: JobRecord) -> None:
        """Raises if the job keeps its payloads in another store than this."""
        if record.payload not in (None, self.url):
            ours = f"has {self.url}" if self.url else "has none"
            raise InvalidSettings(
                f"the job's payloads are in {record.payload}, and this process {ours}: give every client "
                "and worker the same payload_url",
                job_id=record.id,
            )

    def prepare(self) -> None:
        """Readies the store for a new job, once."""
        if not self._is_prepared:
            self.call(self.storage.prepare)
            self._is_prepared = True

    def upload(
        self, job_id: str, blocks: Iterable[Buffers], keep_alive: Callable[[], object]
    ) -> Iterator[list[bytes]]:
        """Writes a job's input, a few objects at a time, and yields the references of each in turn."""
        running: deque[Future[list[bytes]]] = deque()
        self.call(self.storage.prepare)
        self._watch([job_id])
        try:
            for group in _grouped(blocks):
                running.append(self._threads.get().start(self._write_patiently, job_id, group))
                if len(running) == _UPLOADS_AT_ONCE:
                    yield self._take_first(running, keep_alive)
            while running:
                yield self._take_first(running, keep_alive)
        finally:
            for future in running:
                self._leave(future, job_id)

    def write_outputs(self, pieces: Mapping[str, Sequence[Buffers]]) -> dict[str, list[bytes]]:
        """Writes one object for each job id, and returns the references of its pieces."""
        self._watch(pieces)
        futures = {
            job: self._threads.get().start(self._write, job, "output", own) for job, own in pieces.items()
        }
        try:
            references = self._results([*futures.values()])
        except BaseException:
            for job_id, future in futures.items():
                self._leave(future, job_id)
            raise
        self._watch(pieces)  # A job may have been deleted, and its objects removed, during the write.
        return dict(zip(pieces, references, strict=True))

    def resolve(self, record: JobRecord, stored: Sequence[bytes | None]) -> list[Payload]:
        """Returns these values from Redis, with the payload or its loss in place of each reference."""
        values: list[Payload] = list(stored)
        by_object: dict[str, dict[int, Reference]] = defaultdict(dict)
        for at, data in enumerate(stored):
            try:
                if data and is_reference(data):
                    reference = Reference.decode(data)
                    by_object[reference.name][at] = reference
            except Unreadable as loss:
                values[at] = loss
        if by_object:
            self.check_job(record)
            futures = [self._threads.get().start(self._read, record.id, *each) for each in by_object.items()]
            for found in self._results(futures):
                for at, value in found.items():
                    values[at] = value
        return values

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Runs a function that uses `storage`, and gives up if the store hangs."""
        return self._results([self._threads.get().start(function, *args)])[0]

    def close(self) -> None:
        self._threads.take()  # They end when nothing refers to them.

    def _write(self, job_id: str, kind: str, payloads: Sequence[Buffers]) -> list[bytes]:
        name, offset, references, buffers = f"{kind}-{secrets.token_hex(12)}", 0, [], []
        for payload in payloads:
            data = BufferList(payload)
            references.append(Reference(len(data), offset, self._checksum(data.views), name).encode())
            buffers += data.views
            offset += len(data)
        self.storage.write(_checked(job_id), name, buffers)
        return references

    def _write_patiently(self, job_id: str, blocks: Sequence[Buffers]) -> list[bytes]:
        """Tries again while the store is down, as a submit does for Redis."""
        give_up_at, failures = time.monotonic() + self._patience, 0
        while True:
            try:
                return self._write(job_id, "input", blocks)
            except StorageDown:
                if time.monotonic() >= give_up_at:
                    raise
            time.sleep(backoff(failures := failures + 1, 0.05, 1))

    def _read(self, job_id: str, name: str, wanted: dict[int, Reference]) -> dict[int, Payload]:
        start = min(each.offset for each in wanted.values())
        stop = max(each.offset + each.size for each in wanted.values())
        what = f"object {job_id}/{name} in {self.url}"
        if (whole := self.storage.read(_checked(job_id), name, start, stop)) is None:
            return dict.fromkeys(wanted, Unreadable(f"{what} is missing"))
        found: dict[int, Payload] = {}
        for at, reference in wanted.items():
            if len(data := whole[reference.offset - start :][: reference.size]) < reference.size:
                found[at] = Unreadable(f"{what} is truncated")
            else:
                is_intact = self._checksum([data]) == reference.checksum
                found[at] = data if is_intact else Unreadable(f"{what} is damaged")
        return found

    def _checksum(self, parts: Buffers) -> str:
        digest = self._new_hash()
        for part in parts:
            digest.update(part)
        return str(digest.hexdigest())

    def _results(
        self, futures: Sequence[Future[T]], while_slow: Callable[[], object] | None = None
    ) -> list[T]:
        silence = _LONGEST_SILENCE + (self._patience if while_slow else 0)
        if not self._threads.get().wait(futures, silence, while_slow or self._report_slow):
            for future in futures:
                future.cancel()
            raise StorageDown(f"the payload store {self.url} has not answered for {silence:g} s")
        return [future.result() for future in futures]

    def _take_first(self, running: deque[Future[T]], while_slow: Callable[[], object]) -> T:
        (result,) = self._results([running[0]], while_slow)
        running.popleft()
        return result

    def _leave(self, write: Future[Any], job_id: str) -> None:
        """Stops waiting for a write. If it still lands, the cleaner has to hear of it."""

        def watch(_: object) -> None:
            with suppress(StoreUnavailable):
                self._watch([job_id], patience=0)

        if not write.cancel():
            write.add_done_callback(watch)

    def _report_slow(self) -> None:
        """Makes the jobs' `detail` say that the store is slow. That expires unless it is reported again."""
        self.on_slow()
        with suppress(StoreUnavailable):
            _WATCH(self._redis, (), 0, url=self.url, ids=[], slow_ms=round(1500 * SLOW_SECONDS))

    def _watch(self, job_ids: Iterable[str], patience: float | None = None) -> None:
        """Puts the jobs on the cleaner's list. That comes before a write, so a crash leaves no orphan."""
        _WATCH(self._redis, (), patience, url=self.url, ids=list(job_ids))


def _open(url: PayloadUrl, namespace: str) -> tuple[Callable[[], Any], PerProcess[Storage]]:
    """Returns the hash for checksums, and the storage. Both need libraries that only some users install."""
    try:
        from xxhash import xxh3_64

        if not url.bucket:
            return xxh3_64, PerProcess(lambda: Folder(url, namespace))
        from tritonq.store.objects.bucket import Bucket
    except ModuleNotFoundError as error:
        raise InvalidSettings(
            f"payload_url needs the [payloads] extra (no module named {error.name!r}): install tritonq "
            "again as tritonq[payloads]"
        ) from None
    return xxh3_64, PerProcess(lambda: Bucket(url, namespace))


def _checked(job_id: str) -> str:
    if not JOB_ID.fullmatch(job_id):
        raise Unreadable("its record in Redis is damaged")
    return job_id


def _grouped(blocks: Iterable[Buffers]) -> Iterator[list[Buffers]]:
    """Yields the blocks for one object after another."""
    group: list[Buffers] = []
    size = 0
    for block in blocks:
        group.append(block)
        if (size := size + sum(memoryview(part).nbytes for part in block)) > OBJECT_BYTES - MIB:
            yield group
            group, size = [], 0
    if group:
        yield group
