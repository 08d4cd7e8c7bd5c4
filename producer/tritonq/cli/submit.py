"""`tritonq submit`."""

import contextlib
import json
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from tritonq.cli import following
from tritonq.cli.exits import INTERRUPTED
from tritonq.cli.jobs import AsJson, Only, Timeout, connect, show
from tritonq.cli.lines import naming_lines, to_runs
from tritonq.cli.reading import read_file
from tritonq.cli.reading.source import LABELS, Contents, Format, Hints, Target, targets_of
from tritonq.cli.terminal import say
from tritonq.cli.writing import STDOUT, check_destination
from tritonq.client.service import JobService
from tritonq.core.codec import UNNAMED
from tritonq.core.errors import InvalidInput
from tritonq.core.options import timeout_seconds, to_json
from tritonq.core.status import ModelInfo
from tritonq.core.text import did_you_mean


class _Priority(StrEnum):
    HIGH = "high"
    NORMAL = "normal"
    LOW = "low"


class _OnRowError(StrEnum):
    FAIL = "fail"
    SKIP = "skip"


def _file(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Reading the file", case_sensitive=False, **more)


def _job(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="The job", case_sensitive=False, **more)


def submit(
    model: Annotated[str, typer.Argument(help="The model's name.")],
    file: Annotated[Path, typer.Argument(help="A .npy, .npz, .txt, .csv, .tsv or .jsonl file, or -.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="Wait, and write a .npy, .npz or .jsonl file. - prints JSON Lines."
        ),
    ] = None,
    only: Only = None,
    timeout: Timeout = None,
    as_json: AsJson = False,
    format: Annotated[Format | None, _file("If the file's name does not tell.")] = None,
    column: Annotated[
        list[str] | None,
        _file("The columns, keys or array for an input. Repeatable.", "--column", "-c", metavar="INPUT=A,B"),
    ] = None,
    header_line: Annotated[int | None, _file("The header's line, or 0.", min=0, metavar="N")] = None,
    delimiter: Annotated[str | None, _file("One character, or tab.")] = None,
    decimal: Annotated[str | None, _file("The decimal mark: . or ,")] = None,
    encoding: Annotated[str | None, _file("If it is not Unicode, such as cp1252.")] = None,
    version: Annotated[str | None, _job("The model's version.")] = None,
    shared: Annotated[
        list[str] | None, _job("An input with one value for all rows. Repeatable.", metavar="INPUT=VALUE")
    ] = None,
    class_count: Annotated[
        list[str] | None, _job("Gives an output's top N classes. Repeatable.", metavar="OUTPUT=N")
    ] = None,
    parameter: Annotated[
        list[str] | None, _job("For the model. Repeatable.", "--parameter", "-p", metavar="NAME=VALUE")
    ] = None,
    batch_size: Annotated[int | None, _job("The most rows in one call to Triton.")] = None,
    priority: Annotated[_Priority, _job("Its place in the queue.")] = _Priority.NORMAL,
    on_row_error: Annotated[_OnRowError, _job("What a row that the model refuses does.")] = _OnRowError.FAIL,
    sequence_ids: Annotated[str | None, _job("The column that labels sequences.", metavar="COLUMN")] = None,
    deadline: Annotated[float | None, _job("How long it may take.", metavar="SECONDS")] = None,
    result_ttl: Annotated[float | None, _job("How long its result is kept.", metavar="SECONDS")] = None,
    idempotency_key: Annotated[str | None, _job("A repeat with this key gives the same job.")] = None,
    webhook: Annotated[str | None, _job("Gets a notification when it ends.", metavar="URL")] = None,
) -> None:
    """Submit a file's rows as a job. Prints the job's id, or with -o waits and writes the result."""
    hints = Hints(
        format=format,
        columns=column or (),
        labels=sequence_ids,
        encoding=encoding,
        delimiter=_delimiter(delimiter),
        decimal=_decimal(decimal),
        header_line=header_line,
    )
    options: dict[str, Any] = {
        "version": version,
        "outputs": only or None,
        "class_count": dict(map(_class_count, class_count or ())),
        "parameters": dict(map(_parameter, parameter or ())),
        "batch_size": batch_size,
        "priority": priority.value,
        "on_row_error": on_row_error.value,
        "deadline": deadline,
        "result_ttl": result_ttl,
        "idempotency_key": idempotency_key,
        "webhook": webhook,
    }
    _check_output(output, file, timeout)
    with connect() as service:
        known = _look_up(service, model)
        if known and output and output.suffix.lower() == ".npy":
            _check_one_array(known, only or ())
        targets = targets_of(known, batch_size) if known else []
        options["shared"] = dict(_shared(option, targets) for option in shared or ())
        contents = read_file(file, [each for each in targets if each.name not in options["shared"]], hints)
        for note in contents.notes:
            say(f"{file}: {note}")
        job_id = _store(service, model, file, contents, options)
        if output is None:
            return show(service.status(job_id), as_json) if as_json else print(job_id)
        lines = np.array(contents.lines) if contents.lines else None
        del contents  # The wait may be long.
        last = following.save(service, job_id, output, timeout=timeout, lines=lines, announce=True)
        return show(last, as_json) if as_json and output != STDOUT else None


def _store(service: JobService, model: str, file: Path, contents: Contents, options: dict[str, Any]) -> str:
    inputs = dict(contents.inputs)
    metadata: dict[str, Any] = {"file": file.name}
    if contents.lines:
        metadata["line_runs"] = to_runs(contents.lines)
        if len(to_json(metadata)) > service.settings.max_metadata_bytes:
            del metadata["line_runs"]
            say(
                "the rows' lines are too irregular to keep with the job, so a later `tritonq result` gives "
                "only row numbers: use -o here, or raise max_metadata_bytes"
            )
    options = options | {"sequence_ids": inputs.pop(LABELS, None), "metadata": metadata}
    try:
        with naming_lines(np.array(contents.lines) if contents.lines else None):
            return service.submit(model, inputs.get(UNNAMED, inputs), options)
    except KeyboardInterrupt:
        say("stopped while submitting: if the job was stored all the same, `tritonq jobs` lists it")
        raise typer.Exit(INTERRUPTED) from None


def _look_up(service: JobService, model: str) -> ModelInfo | None:
    models = {each.name: each for each in service.models()}
    if model in models and models[model].metadata:
        return models[model]
    say(f"no worker has seen model {model!r}{did_you_mean(model, models)}, so types are inferred")
    return None


def _check_output(output: Path | None, file: Path, timeout: float | None) -> None:
    timeout_seconds(timeout)
    if output is None:
        if timeout is not None:
            raise InvalidInput("--timeout bounds the wait for -o: to bound the job, pass --deadline")
        return
    check_destination(output)
    with contextlib.suppress(OSError):
        if output.samefile(file):
            raise InvalidInput(f"-o would overwrite the input, {file}: choose another name")


def _check_one_array(model: ModelInfo, only: Sequence[str]) -> None:
    if model.config.get("model_transaction_policy", {}).get("decoupled"):
        raise InvalidInput(
            "a .npy file holds one array, but the model streams responses: write .npz or .jsonl"
        )
    if len(names := set(only) or {each["name"] for each in model.metadata["outputs"]}) > 1:
        raise InvalidInput(
            f"a .npy file holds one array, but the outputs are {sorted(names)}: choose one with --only, or "
            "write .npz"
        )


def _delimiter(given: str | None) -> str | None:
    if given is not None and given.lower() in ("tab", "\\t"):
        return "\t"
    if given is not None and (len(given) != 1 or given in '"\r\n'):
        raise InvalidInput(f"--delimiter must be one character or the word tab, not {given!r}")
    return given


def _decimal(given: str | None) -> str | None:
    if given not in (None, ".", ","):
        raise InvalidInput(f"--decimal must be . or , and not {given!r}")
    return given


def _shared(option: str, targets: Sequence[Target]) -> tuple[str, Any]:
    """The value is JSON for a numeric input. For an input of unknown type, it is text unless it is JSON."""
    name, has_value, text = option.partition("=")
    if not has_value:
        raise InvalidInput(f"--shared must be INPUT=VALUE, not {option!r}")
    if targets and name not in (names := [each.name for each in targets]):
        raise InvalidInput(f"--shared: the model has no input {name!r}{did_you_mean(name, names)}")
    target = next((each for each in targets if each.name == name), Target())
    if target.datatype != "BYTES":
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(text), bool | int | float | list):
                return name, value
    if target.numeric:
        raise InvalidInput(f"--shared {name} must be a number or a list such as [1, 2], not {text!r:.80}")
    return name, text


def _class_count(option: str) -> tuple[str, int]:
    name, _, count = option.rpartition("=")
    if not (name and count.isdecimal() and len(count) < 19):
        raise InvalidInput(f"--class-count must be OUTPUT=N, such as logits=5, not {option!r}")
    return name, int(count)


def _parameter(option: str) -> tuple[str, Any]:
    """A value that is JSON has that type, and any other is text."""
    name, has_value, text = option.partition("=")
    if not has_value:
        raise InvalidInput(f"--parameter must be NAME=VALUE, not {option!r}")
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), bool | int | float | str):
            return name, value
    return name, text
