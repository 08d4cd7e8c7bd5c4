"""Waits for a job on behalf of a request, and encodes its result."""

from tritonq.client.reader import ResultReader
from tritonq.client.steps import Steps
from tritonq.core.errors import JobFailed, TritonqError
from tritonq.core.record import Snapshot
from tritonq.gateway.errors import HttpError
from tritonq.gateway.result import Encoded, ResultWriter, Wanted


def encoded_result(
    reader: ResultReader, job_id: str, wanted: Wanted, failure_status: int | None
) -> Steps[Encoded]:
    """A job that did not succeed is refused with `failure_status`, or else with its code's own status."""
    snapshot = yield from reader.wait_for_end(job_id, with_output=not wanted.start)
    if not wanted.partial:
        _require_success(snapshot, failure_status)
    writer = ResultWriter(snapshot.record, wanted)
    record = yield from reader.read_committed(snapshot, writer)
    if not (writer.complete or wanted.partial):
        raise JobFailed(f"job {job_id} lost rows of its output", code="data_lost", job_id=job_id)
    yield writer.finish(record)


def _require_success(snapshot: Snapshot, status: int | None) -> None:
    job, why = snapshot.record, f" ({snapshot.detail})" if snapshot.detail else ""
    try:
        job.raise_if_failed()
    except TritonqError as error:
        raise HttpError.of(error, status) from None
    if not job.ended:
        raise HttpError(
            "not_finished",
            f"job {job.id} is {job.state}, with {job.rows_done:,} of {job.rows:,} rows done{why}: "
            "ask again, with `Prefer: wait=30` to wait for it, or with ?partial=true for the rows so far",
            job_id=job.id,
        )
