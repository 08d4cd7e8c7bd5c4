"""Stores, cancels, retries and deletes jobs."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.json import decode

from tritonq.core import errors
from tritonq.core.options import CommonFields
from tritonq.core.record import JobRecord
from tritonq.core.settings import ClientSettings
from tritonq.core.text import uneven_rows
from tritonq.store import admission
from tritonq.store.connection import Connection
from tritonq.store.payloads import PIPELINED_BYTES, UPLOAD_TTL_MS
from tritonq.store.scripts import Script

_RESERVE = Script("jobs/reserve", works_when_full=False)
_SUBMIT = Script("jobs/submit", works_when_full=False)
_SUBMIT_UPLOAD = Script("jobs/submit_upload", works_when_full=False)
_CANCEL, _RETRY, _DELETE = Script("jobs/cancel"), Script("jobs/retry"), Script("jobs/delete")
_REPLICA_WAIT_MS = 3000


class NewJob(Struct, omit_defaults=True, gc=False):
    """The fields of a job that is about to be stored, other than those in `CommonFields`."""

    id: str
    rows: int
    input_bytes: int = field(name="bytes")
    blocks: int
    lengths: dict[str, int] | None = None
    sequences: int | None = None
    metadata: str | None = None
    idempotency: str | None = None
    fingerprint: str | None = None
    fields: int | None = None
    """For an uploaded input, how many fields it has when it is complete."""
    has_draft: bool = False
    """Its rows run while it is being uploaded."""


class _Admission(admission.Refusal):
    id: str = ""
    has_draft: bool = False


class _Submitted(Struct):
    ids: list[str] | dict[str, None]  # Lua writes an empty list as {}.
    refused: _Admission | None = None


class JobStore:
    def __init__(self, redis: Connection, settings: ClientSettings) -> None:
        self._redis, self._settings, self._replicas = redis, settings, settings.wait_for_replicas

    def reserve(self, common: CommonFields, job: NewJob, index: bytes) -> str | None:
        """Opens an upload and sets `job.has_draft`, or returns the id of a job with its idempotency key."""
        args = {"job": job, "common": common, "ttl_ms": UPLOAD_TTL_MS, "limits": self._limits(common)}
        is_long = job.input_bytes > PIPELINED_BYTES and job.blocks > 1
        wants_draft = is_long and not (job.sequences or job.lengths)
        answer = decode(_RESERVE(self._redis, [index], **args, wants_draft=wants_draft), type=_Admission)
        if answer.outcome not in ("reserved", "stored"):
            raise _refusal(answer, job)
        job.has_draft = answer.has_draft
        return answer.id or None

    def submit(self, common: CommonFields, jobs: Sequence[NewJob], blobs: Sequence[bytes]) -> Iterator[str]:
        """Yields the id of each job stored, and raises at the first that is refused.

        `blobs` has each job's small input, or is empty for one job whose input has been uploaded.
        """
        wait = [("WAIT", self._replicas, _REPLICA_WAIT_MS)] if self._replicas else []
        args = {"common": common, "jobs": jobs, "limits": self._limits(common), "replicated": bool(wait)}
        try:
            reply, *confirmed = (_SUBMIT if blobs else _SUBMIT_UPLOAD).run_before(
                self._redis, wait, blobs, args
            )
        except errors.StoreUnavailable as error:
            error.job_id = jobs[0].id
            raise
        answer = decode(reply, type=_Submitted)
        yield from answer.ids
        if answer.refused:
            raise _refusal(answer.refused, jobs[len(answer.ids)])
        if confirmed and confirmed[0] < self._replicas:
            raise errors.StoreUnavailable(
                f"{confirmed[0]} of {self._replicas} Redis replicas confirmed the submit, so it runs but "
                "may not survive a failover: mend the replicas, and repeat it under an idempotency_key",
                job_id=next(iter(answer.ids)),
            )

    def cancel(self, job_id: str, patience: float | None = None) -> None:
        _CANCEL(self._redis, (), patience, id=job_id)

    def retry(self, record: JobRecord) -> None:
        args = {
            "id": record.id,
            "run": record.run,
            "bytes": record.input_bytes,
            "limits": self._limits(record),
        }
        if refusal := _RETRY(self._redis, **args):
            raise _refusal(decode(refusal, type=_Admission), record)

    def delete(self, job_id: str) -> None:
        _DELETE(self._redis, id=job_id)

    def _limits(self, job: CommonFields | JobRecord) -> dict[str, Any]:
        return admission.limits(self._settings, [job.tenant] if job.tenant else [])


def _refusal(answer: _Admission, job: NewJob | JobRecord) -> errors.TritonqError:
    match answer.outcome:
        case "conflict":
            return errors.IdempotencyConflict(
                f"job {answer.id} has this idempotency_key, with another model, input or options: "
                "use a new key",
                job_id=answer.id,
            )
        case "newer":
            return errors.UnsupportedFormat(
                "a newer tritonq stored the job with this idempotency_key: upgrade tritonq", job_id=answer.id
            )
        case "uneven":
            lengths = uneven_rows(job.lengths or {})
            return errors.InvalidInput(
                f"the model takes batches, so all inputs need as many rows, but {lengths}"
            )
        case "upload_lost":
            return errors.StoreUnavailable(
                "Redis lost part of the upload, and no job was made: submit it again"
            )
    return admission.error(answer)
