"""Waits for a job in the terminal, and saves its result."""

import contextlib
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import typer

from tritonq.cli.exits import INTERRUPTED
from tritonq.cli.lines import from_metadata, naming_lines
from tritonq.cli.terminal import counted, say
from tritonq.cli.writing import STDOUT, write_file
from tritonq.cli.writing.outcome import Outcome, RowGroup, from_parts, from_result, only
from tritonq.client.service import JobService
from tritonq.client.steps import run
from tritonq.client.sync_client import Job
from tritonq.core.errors import StoreUnavailable, TritonqError, WaitTimeout
from tritonq.core.options import InferenceOptions, timeout_seconds
from tritonq.core.record import JobRecord
from tritonq.core.status import JobStatus
from tritonq.core.tensors import Array

_REFRESH_SECONDS = 0.2
_FAILURES_SHOWN = 5


def wait(job: Job, timeout: float | None) -> JobStatus:
    """Returns the status when the job ends or the time is up."""
    give_up_at = time.monotonic() + timeout_seconds(timeout)
    told = set()
    with _progress_bar() as show:
        while not (status := job.status()).state.final and (left := give_up_at - time.monotonic()) > 0:
            show(status)
            if status.detail and status.detail not in told:
                say(f"waiting: {status.detail}")
                told.add(status.detail)
            # If Redis stays down, the next `status` reports it.
            with contextlib.suppress(WaitTimeout, StoreUnavailable):
                job.wait(min(left, _REFRESH_SECONDS))
    return status


def save(
    service: JobService,
    job_id: str,
    path: Path,
    *,
    timeout: float | None,
    names: Sequence[str] = (),
    partial: bool = False,
    lines: Array | None = None,
    announce: bool = False,
) -> JobStatus:
    """Waits, and writes the result. With `partial` it writes what there is, and then raises."""
    job = Job(service, job_id)
    again = ["tritonq", "result", job_id, *(["-o", str(path)] if path != STDOUT else [])]
    with resume_hint(job_id, shlex.join([*again, *(f"--only={name}" for name in names)])):
        if announce:
            say(f"submitted job {job_id}")
        status = wait(job, timeout)
        lines = from_metadata(status.metadata, status.rows_total) if lines is None else lines
        record = service.snapshot(job_id).record
        if record.state == "succeeded" or partial:
            failures: list[str] = []
            groups = _noting_failures(_groups(service, record), failures, lines)
            try:
                write_file(path, Outcome(only(groups, names) if names else groups, status.rows_total, lines))
            except TritonqError as error:
                error.args = (
                    f"{error}. To try again without running the job: tritonq result {job_id} -o FILE",
                )
                raise
            _report(record, path, failures, lines)
        with naming_lines(lines):
            raise_unless_succeeded(record)
    return status


def raise_unless_succeeded(record: JobRecord) -> None:
    record.raise_if_failed()
    if record.state != "succeeded":
        done = f"{record.rows_done:,} of {counted(record.rows, 'row')} done"
        raise WaitTimeout(f"job {record.id} is still {record.state}, with {done}", job_id=record.id)


@contextlib.contextmanager
def resume_hint(job_id: str, command: str) -> Iterator[None]:
    """If the wait is interrupted, tells the user that the job goes on, and how to get back to it."""
    try:
        yield
    except (WaitTimeout, StoreUnavailable) as error:
        error.args = (f"{error}. The job goes on. To get back to it: {command}",)
        raise
    except KeyboardInterrupt:
        say(f"the job goes on.\nTo get back to it: {command}\nTo stop it: tritonq cancel {job_id}")
        raise typer.Exit(INTERRUPTED) from None


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[JobStatus], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import console, progress

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), "rows", progress.TimeRemainingColumn())
    with progress.Progress(
        "{task.description}", *columns, console=console.Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task("", visible=False)
        yield lambda status: bar.update(
            task, description=status.state, completed=status.rows_done, total=status.rows_total, visible=True
        )


def _groups(service: JobService, record: JobRecord) -> Iterator[RowGroup]:
    options = InferenceOptions.decode(record.request)
    job, wanted = Job(service, record.id), options.outputs
    models = [model for model in service.models() if model.name == record.model]
    declared = [each for model in models for each in model.metadata.get("outputs", ())]
    fixed = any(each["shape"][:1] != [-1] for each in declared if not wanted or each["name"] in wanted)
    fixed = fixed or bool(options.class_count)
    fixed = fixed and not record.responses and run(service.reader(0).is_whole(record.id))
    if record.state == "succeeded":
        return from_parts(job.stream(), decoupled=bool(record.responses), fixed=fixed)
    return from_result(job.result(0, partial=True), fixed=fixed)


def _noting_failures(
    groups: Iterable[RowGroup], failures: list[str], lines: Array | None
) -> Iterator[RowGroup]:
    for group in groups:
        for row, message in group.errors.items():
            if len(failures) < _FAILURES_SHOWN:
                failures.append(f"row {row}: {message}" if lines is None else f"line {lines[row]}: {message}")
        yield group


def _report(record: JobRecord, path: Path, failures: list[str], lines: Array | None) -> None:
    suffix = path.suffix.lower()
    if failed := record.rows_failed + record.rows - record.rows_done:
        marked = ", and hold fillers" if suffix in (".npy", ".npz") else ""
        say("\n".join([f"{failed:,} of {counted(record.rows, 'row')} have no result{marked}:", *failures]))
    if suffix == ".npy" and lines is not None and lines[-1] - lines[0] >= len(lines):
        say("the rows are not on consecutive lines: .npz and .jsonl give each row's line")
    if path != STDOUT:
        say(f"wrote the result of {counted(record.rows_done, 'row')} to {path}")
