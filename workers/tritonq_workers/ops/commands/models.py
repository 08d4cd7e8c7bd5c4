"""`tritonq models`."""

from pathlib import Path
from typing import Annotated

import typer

from tritonq_workers.ops.admin import models as questions
from tritonq_workers.ops.admin.asking import ask_all
from tritonq_workers.ops.admin.output import AsJson, OneReplica, default_command, show

models = typer.Typer(help="List, inspect, load and unload models, on every Triton replica.")

_INDEX = ("model", "version", "state", "reason")
_Model = Annotated[str, typer.Argument(help="The model's name.")]
_Version = Annotated[int | None, typer.Option(min=1, max=2**63 - 1, help="One version of the model.")]
_Timeout = Annotated[int, typer.Option(min=1, max=86_400, help="Seconds to wait.")]


@default_command(models)
@models.command("list")
def _list(replica: OneReplica = None, as_json: AsJson = False) -> None:
    """List each model version and its state."""
    show(ask_all(questions.index, only=replica), as_json, *_INDEX)


@models.command("show")
def _show(
    model: _Model, version: _Version = None, replica: OneReplica = None, as_json: AsJson = False
) -> None:
    """Show a model's inputs, outputs and configuration."""
    rows = ask_all(
        lambda each: questions.describe(each, model, str(version or "")), model=model, only=replica
    )
    show(rows, as_json)


@models.command("stats")
def _stats(
    model: Annotated[str, typer.Argument(help="The model's name. By default, all.")] = "",
    version: _Version = None,
    replica: OneReplica = None,
    as_json: AsJson = False,
) -> None:
    """Show Triton's own counts and mean times, since each model was loaded."""
    if version and not model:
        raise typer.BadParameter("--version needs a model")
    wanted = str(version or "")
    rows = ask_all(lambda each: questions.statistics(each, model, wanted), model=model, only=replica)
    show(
        rows, as_json, "model", "version", "succeeded", "failed", "rows", "batches", "queue_ms", "compute_ms"
    )


@models.command("load")
def _load(
    model: _Model,
    config: Annotated[
        Path | None, typer.Option(help="A whole configuration, as JSON or config.pbtxt, to use instead.")
    ] = None,
    timeout: _Timeout = 600,
    replica: OneReplica = None,
    as_json: AsJson = False,
) -> None:
    """Load or reload a model. Triton must run with --model-control-mode=explicit."""
    override = questions.read_config(config) if config else None
    rows = ask_all(lambda each: questions.load(each, model, override, timeout), model=model, only=replica)
    show(rows, as_json, *_INDEX)


@models.command("unload")
def _unload(
    model: _Model,
    dependents: Annotated[
        bool, typer.Option("--dependents", help="Also unload the models that an ensemble brought with it.")
    ] = False,
    timeout: _Timeout = 600,
    replica: OneReplica = None,
    as_json: AsJson = False,
) -> None:
    """Unload a model. Its jobs wait until it is loaded again."""
    rows = ask_all(lambda each: questions.unload(each, model, dependents, timeout), model=model, only=replica)
    show(rows, as_json, *_INDEX)
