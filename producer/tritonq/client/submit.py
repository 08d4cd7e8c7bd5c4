"""Turns a caller's arguments into stored jobs."""

import contextlib
import copy
import hashlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any, Self

from msgspec.json import encode
from msgspec.structs import replace

from tritonq.client.inputs import Matrix, to_columns, to_shared
from tritonq.client.upload import Upload
from tritonq.core.codec import encode_index
from tritonq.core.errors import InvalidInput, StoreUnavailable
from tritonq.core.job_ids import new_job_id
from tritonq.core.options import common_fields, drop_none, metadata_json, sequence_ids, text, to_json
from tritonq.core.record import FORMAT, TASK_FORMAT
from tritonq.core.settings import MIB, ClientSettings
from tritonq.core.tenants import within_limits
from tritonq.core.tensors import Column
from tritonq.store.jobs import JobStore, NewJob
from tritonq.store.objects.store import ObjectStore
from tritonq.store.payloads import SMALL_BYTES, RedisPayloads

_BATCH_JOBS, _BATCH_BYTES = 256, MIB


class Submission:
    """Jobs with the same model and options. All are checked before any is stored."""

    def __init__(
        self,
        settings: ClientSettings,
        model: str,
        options: Mapping[str, Any],
        tenant: str | None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`defaults` are options that the user did not ask for, so a tenant's limits lower them silently."""
        self._settings, self._options = settings, options
        common = common_fields(model, {**defaults, **drop_none(**options)} if defaults else options)
        if tenant and common.tenant not in (None, tenant):
            raise InvalidInput(f"this API key's jobs belong to tenant {tenant!r}: leave tenant out")
        common = replace(common, tenant=tenant or common.tenant, trace=_current_trace())
        self._common = within_limits(common, options, settings.tenants)
        self._sequence_ids = sequence_ids(options)
        self._shared = to_shared(shared) if (shared := options.get("shared")) else None
        self._jobs: list[tuple[NewJob, Upload]] = []

    @classmethod
    def merged(cls, submissions: Sequence[Self]) -> Self:
        """Returns one submission with the jobs of several that have the same `options_key`."""
        merged = copy.copy(submissions[0])
        merged._jobs = [job for each in submissions for job in each._jobs]
        return merged

    @property
    def job_id(self) -> str:
        """The id that the first job will have, unless its idempotency key finds an earlier job."""
        return self._jobs[0][0].id

    @property
    def is_small(self) -> bool:
        return all(_is_small(job) for job, _ in self._jobs)

    def options_key(self) -> bytes:
        return encode(self._common, enc_hook=str)

    def add(self, inputs: object, idempotency_key: object, metadata: object) -> None:
        self.add_columns(to_columns(inputs, self._settings.max_tensors), idempotency_key, metadata)

    def add_columns(self, columns: dict[str, Column], idempotency_key: object, metadata: object) -> str:
        """Returns the id that the job will have, unless its idempotency key finds an earlier job."""
        if type(columns) is Matrix:
            self._common = replace(self._common, task_format=TASK_FORMAT)
        upload = Upload(columns, self._settings, self._sequence_ids, self._shared)
        job = NewJob(new_job_id(), upload.rows, upload.bytes, len(upload.starts) - 1, upload.lengths)
        if self._sequence_ids is not None:
            job.sequences = len(set(self._sequence_ids))
        if metadata is not None:
            job.metadata = metadata_json(metadata, self._settings.max_metadata_bytes)
        if idempotency_key is not None:
            scoped = to_json([self._common.tenant, text("idempotency_key", idempotency_key)])
            job.idempotency = hashlib.sha256(scoped.encode()).hexdigest()
            job.fingerprint = self._fingerprint(upload)
        self._jobs.append((job, upload))
        return job.id

    def add_many(self, list_of_inputs: object) -> None:
        if not isinstance(list_of_inputs, list | tuple):
            kind = type(list_of_inputs).__name__
            raise InvalidInput(f"submit_many takes a list with one job's inputs in each item, not a {kind}")
        if isinstance(self._options.get("idempotency_key"), str):
            raise InvalidInput("one idempotency_key cannot name many jobs: pass a list with a key for each")
        per_job = (self._per_job(name, len(list_of_inputs)) for name in ("idempotency_key", "metadata"))
        for number, job in enumerate(zip(list_of_inputs, *per_job, strict=True)):
            try:
                self.add(*job)
            except InvalidInput as error:
                raise InvalidInput(f"job {number}: {error}", row=error.row) from None

    def store(self, jobs: JobStore, payloads: RedisPayloads, objects: ObjectStore) -> Iterator[str]:
        """Yields each job's id once it is stored. Jobs with small inputs are stored many to a script call."""
        if objects.url:
            objects.prepare()
            self._common = replace(self._common, payload=objects.url, format=FORMAT, task_format=TASK_FORMAT)
        batch: list[NewJob] = []
        blobs: list[bytes] = []
        size = 0
        for job, upload in self._jobs:
            small = _is_small(job)
            if batch and (not small or len(batch) == _BATCH_JOBS or size > _BATCH_BYTES):
                yield from jobs.submit(self._common, batch, blobs)
                batch, blobs, size = [], [], 0
            if small:
                blobs.append(upload.only_block())
                batch.append(job)
                size += upload.bytes + len(job.metadata or "")
            else:
                yield from self._store_large(jobs, payloads, objects, job, upload)
        if batch:
            yield from jobs.submit(self._common, batch, blobs)

    def _store_large(
        self, jobs: JobStore, payloads: RedisPayloads, objects: ObjectStore, job: NewJob, upload: Upload
    ) -> Iterator[str]:
        cuts = {"cuts": [to_json(upload.cuts).encode()]} if job.sequences else {}
        job.fields = 1 + len(cuts) + job.blocks
        if earlier := jobs.reserve(self._common, job, encode_index(upload.starts)):
            yield earlier
            return
        try:
            if objects.url:
                payloads.write_input(job.id, cuts.items())
                _upload_objects(payloads, objects, job, upload)
            else:
                blocks = enumerate(upload.blocks())
                payloads.write_input(job.id, chain(cuts.items(), blocks), has_draft=job.has_draft)
            yield from jobs.submit(self._common, [job], [])
        except BaseException:  # The discard leaves alone an upload that has become a job.
            with contextlib.suppress(StoreUnavailable):
                payloads.discard_input(job.id)
            raise

    def _per_job(self, name: str, jobs: int) -> Sequence[object]:
        given = self._options.get(name)
        if not isinstance(given, list | tuple):
            return [given] * jobs
        if len(given) != jobs:
            raise InvalidInput(f"{name} needs one item a job, but has {len(given):,} for {jobs:,} jobs")
        return given

    def _fingerprint(self, upload: Upload) -> str:
        digest = hashlib.sha256(to_json([self._common.model, self._common.request]).encode())
        for buffer in chain.from_iterable(upload.fingerprint_blocks()):
            digest.update(buffer)
        return digest.hexdigest()


def _is_small(job: NewJob) -> bool:
    """Whether its input is passed to the submit script, and needs no upload."""
    return job.input_bytes <= SMALL_BYTES and job.blocks == 1 and not job.sequences


def _upload_objects(payloads: RedisPayloads, objects: ObjectStore, job: NewJob, upload: Upload) -> None:
    """Puts the blocks in the payload store, and the reference to each in Redis once it is there."""
    numbers = count()
    for references in objects.upload(job.id, upload.blocks(), lambda: payloads.keep_upload(job.id)):
        payloads.write_input(job.id, [(next(numbers), [reference]) for reference in references])
        if job.has_draft:
            payloads.advance_upload(job.id)


def _current_trace() -> dict[str, str] | None:
    """Returns the W3C headers of the caller's trace, without its baggage, which may hold secrets."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry.context import get_current

    if not get_current():
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    return headers or None
