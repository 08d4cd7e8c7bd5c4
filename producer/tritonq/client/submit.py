"""From a caller's arguments to stored jobs."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from tritonq.client.inputs import to_columns
from tritonq.client.tracing import current_trace
from tritonq.client.upload import Upload
from tritonq.core.codec import encode_index
from tritonq.core.errors import InvalidInput, StoreUnavailable
from tritonq.core.options import metadata_json, sequence_labels, shared_fields, text
from tritonq.core.settings import MIB, ClientSettings
from tritonq.store import payloads
from tritonq.store.jobs import JobStore, Record
from tritonq.store.scripts import drop_none, to_json

_BATCH_JOBS, _BATCH_BYTES = 256, MIB


class Submission:
    """Jobs with the same model and options. All are checked before any is stored."""

    def __init__(
        self, settings: ClientSettings, model: str, options: Mapping[str, Any], owner: str | None
    ) -> None:
        self._settings = settings
        self._shared = shared_fields(model, options) | drop_none(owner=owner, trace=current_trace())
        self._labels = sequence_labels(options)
        self._options = options
        self._jobs: list[tuple[Record, Upload]] = []

    def add(self, inputs: object) -> str:
        """Returns the job's id, unless it turns out to repeat an earlier one."""
        return self._add(inputs, self._options.get("idempotency_key"), self._options.get("metadata"))

    def add_many(self, list_of_inputs: object) -> None:
        if not isinstance(list_of_inputs, list | tuple):
            kind = type(list_of_inputs).__name__
            raise InvalidInput(f"submit_many takes a list with one job's inputs in each item, not a {kind}")
        if isinstance(self._options.get("idempotency_key"), str):
            raise InvalidInput("one idempotency_key cannot name many jobs: pass a list with a key for each")
        keys, metadata = (
            self._per_job(name, len(list_of_inputs)) for name in ("idempotency_key", "metadata")
        )
        for number, job in enumerate(zip(list_of_inputs, keys, metadata, strict=True)):
            try:
                self._add(*job)
            except InvalidInput as error:
                raise InvalidInput(f"job {number}: {error}") from None

    def store(self, store: JobStore) -> Iterator[str]:
        """Yields each job's id once it is stored. Small jobs travel together, inside the script's call."""
        batch: list[Record] = []
        blobs: list[bytes] = []
        size = 0
        for job, upload in self._jobs:
            small = upload.bytes <= payloads.LUA_BYTES and job["blocks"] == 1 and self._labels is None
            if batch and (not small or len(batch) == _BATCH_JOBS or size > _BATCH_BYTES):
                yield from store.submit(self._shared, batch, blobs)
                batch, blobs, size = [], [], 0
            if small:
                blobs.append(upload.only_block())
                job["blob"] = len(blobs)
                batch.append(job)
                size += upload.bytes + len(job.get("metadata", ""))
            elif earlier := self._upload(store, job, upload):
                yield earlier
            else:
                yield from store.submit(self._shared, [job], [])
        if batch:
            yield from store.submit(self._shared, batch, blobs)

    def _per_job(self, name: str, jobs: int) -> Sequence[object]:
        given = self._options.get(name)
        if not isinstance(given, list | tuple):
            return [given] * jobs
        if len(given) != jobs:
            raise InvalidInput(f"{name} needs one item a job, but has {len(given):,} for {jobs:,} jobs")
        return given

    def _add(self, inputs: object, key: object, metadata: object) -> str:
        upload = Upload(to_columns(inputs), self._settings, self._labels)
        job_id = _new_id()
        job: Record = {"id": job_id, "rows": upload.rows, "bytes": upload.bytes}
        job["blocks"] = len(upload.starts) - 1
        if upload.lengths:
            job["lengths"] = upload.lengths
        if self._labels is not None:
            job["sequences"] = len(set(self._labels))
        if metadata is not None:
            job["metadata"] = metadata_json(metadata, self._settings.max_metadata_bytes)
        if key is not None:
            scoped = to_json([self._shared.get("owner"), text("idempotency_key", key)])
            job["idempotency"] = hashlib.sha256(scoped.encode()).hexdigest()
            job["fingerprint"] = self._fingerprint(upload)
        self._jobs.append((job, upload))
        return job_id

    def _fingerprint(self, upload: Upload) -> str:
        digest = hashlib.sha256(to_json([self._shared["model"], self._shared["request"]]).encode())
        for buffer in chain.from_iterable(upload.blocks()):
            digest.update(buffer)
        return digest.hexdigest()

    def _upload(self, store: JobStore, job: Record, upload: Upload) -> str | None:
        """Writes the blocks, unless the job repeats an earlier one, whose id it then returns."""
        cuts = {"cuts": [to_json(upload.cuts).encode()]} if self._labels is not None else {}
        job["fields"] = 1 + len(cuts) + job["blocks"]
        if earlier := store.reserve(
            job, priority=self._shared["priority"], index=encode_index(upload.starts)
        ):
            return earlier
        try:
            payloads.upload(store.redis, job["id"], chain(cuts.items(), enumerate(upload.blocks())))
        except BaseException:
            with contextlib.suppress(StoreUnavailable):
                payloads.abandon_upload(store.redis, job["id"])
            raise
        return None


def _new_id() -> str:
    """32 hex digits: the time in microseconds, so that ids sort by age, and then 72 random bits."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(9).hex()}"
