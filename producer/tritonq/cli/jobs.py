"""`tritonq status`, `result`, `cancel`, `retry` and `jobs`."""

import json
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from tritonq.cli import following
from tritonq.cli.lines import from_metadata, naming_lines
from tritonq.cli.terminal import plain, print_lines
from tritonq.cli.writing import STDOUT, check_destination
from tritonq.client.service import JobService, checked_id
from tritonq.client.sync_client import Job
from tritonq.core.errors import TritonqError
from tritonq.core.status import JobState, JobStatus, status_json
from tritonq.core.text import one_line

AsJson = Annotated[bool, typer.Option("--json", help="Print the status as JSON.")]
Only = Annotated[list[str] | None, typer.Option(metavar="OUTPUT", help="Keep only this output. Repeatable.")]
Timeout = Annotated[
    float | None,
    typer.Option(min=0, metavar="SECONDS", help="Stop waiting after this long. The job goes on."),
]
_Id = Annotated[
    str, typer.Argument(metavar="ID", help="The job's id.", parser=lambda text: checked_id(text.strip()))
]


def connect() -> closing[JobService]:
    return closing(JobService(None, {}))


def status(
    job_id: _Id,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the end, and exit by its state.")] = False,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Show a job's state and progress."""
    with connect() as service:
        if not wait and timeout is None:
            return show(service.status(job_id), as_json)
        with following.resume_hint(job_id, f"tritonq status {job_id} --wait"):
            show(last := following.wait(Job(service, job_id), timeout), as_json)
            with naming_lines(from_metadata(last.metadata, last.rows_total)):
                return following.raise_unless_succeeded(service.snapshot(job_id).record)


def result(
    job_id: _Id,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .npy, .npz or .jsonl file, or - to print JSON Lines.")
    ] = STDOUT,
    only: Only = None,
    partial: Annotated[
        bool, typer.Option("--partial", help="Write the rows that are done, even if the job is not.")
    ] = False,
    timeout: Timeout = None,
    as_json: Annotated[bool, typer.Option("--json", help="With -o, print the status as JSON.")] = False,
) -> None:
    """Wait for a job, and write its result."""
    check_destination(output)
    with connect() as service:
        last = following.save(service, job_id, output, timeout=timeout, names=only or (), partial=partial)
    if as_json and output != STDOUT:
        show(last, as_json)


def cancel(job_id: _Id, as_json: AsJson = False) -> None:
    """Stop a job. The rows that are done are kept."""
    with connect() as service:
        show(after := service.cancel(job_id), as_json)
    if after.state != JobState.CANCELED:
        raise TritonqError(f"job {job_id} had already ended as {after.state}", job_id=job_id)


def retry(job_id: _Id, as_json: AsJson = False) -> None:
    """Resume a job that failed, was canceled or timed out."""
    with connect() as service:
        before = service.status(job_id)
        show(service.retry(job_id), as_json)
    if before.state == JobState.SUCCEEDED:
        raise TritonqError(f"job {job_id} has succeeded, so there is nothing to retry", job_id=job_id)


def jobs(
    state: Annotated[JobState | None, typer.Option(case_sensitive=False, help="Only this state.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many to list.")] = 20,
    after: Annotated[str | None, typer.Option(metavar="ID", help="Go on after this job.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list of statuses.")] = False,
) -> None:
    """List jobs, newest first."""
    with connect() as service:
        found = service.jobs(state, model, limit, after)
    if as_json:
        return print(json.dumps([status_json(each) for each in found]))
    table = [("ID", "STATE", "ROWS", "CREATED", "MODEL")] + [
        (job.id, job.state, f"{job.rows_done}/{job.rows_total}", _local(job.created_at), one_line(job.model))
        for job in found
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return print_lines("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def show(job: JobStatus, as_json: bool) -> None:
    if as_json:
        print(json.dumps(status_json(job)))
    else:
        print_lines(f"{name:<9} {plain(value)}" for name, value in _fields(job) if value)


def _fields(job: JobStatus) -> Iterator[tuple[str, str | None]]:
    yield "id", job.id
    yield "model", job.model + (f", version {job.model_version}" if job.model_version else "")
    yield "state", job.state + (f" (run {job.run})" if job.run > 1 else "")
    failed = f", {job.rows_failed:,} failed" if job.rows_failed else ""
    yield "rows", f"{job.rows_done:,} of {job.rows_total:,} done{failed}"
    yield "waiting", job.detail
    yield "error", f"{job.error.code}: {job.error.message}" if job.error else None
    times = {"created": job.created_at, "started": job.started_at, "finished": job.finished_at}
    for name, time in times.items():
        yield name, _local(time) if time else None
    for kind, each in job.deliveries.items():
        yield kind, f"{each.state} (attempts: {each.attempts}){f': {each.error}' if each.error else ''}"
    metadata = {name: value for name, value in job.metadata.items() if name != "line_runs"}
    yield "metadata", json.dumps(metadata, ensure_ascii=False) if metadata else None


def _local(time: datetime) -> str:
    return time.astimezone().isoformat(timespec="seconds")
