"""`tritonq server`."""

from typing import Annotated

import typer

from tritonq_workers.ops.admin import server as questions
from tritonq_workers.ops.admin.asking import ask_all
from tritonq_workers.ops.admin.output import AsJson, OneReplica, default_command, show

server = typer.Typer(help="Ask every Triton replica about itself, and change its trace and log settings.")

_Changes = Annotated[list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help="Settings to change.")]


@default_command(server)
@server.command("health")
def _health(replica: OneReplica = None, as_json: AsJson = False) -> None:
    """Show whether each replica is live and ready. The exit code is 1 unless all are."""
    rows = ask_all(questions.health, only=replica)
    show(rows, as_json, "live", "ready", "models_ready")
    if not all(row["live"] and row["ready"] for row in rows):
        raise typer.Exit(1)


@server.command("metadata")
def _metadata(replica: OneReplica = None, as_json: AsJson = False) -> None:
    """Show each replica's version and extensions."""
    show(ask_all(questions.metadata, only=replica), as_json)


@server.command("trace")
def _trace(
    settings: _Changes = None,
    model: Annotated[str, typer.Option(help="One model's settings, instead of the server's.")] = "",
    replica: OneReplica = None,
    as_json: AsJson = False,
) -> None:
    """Show or change the trace settings, such as trace_level=TIMESTAMPS trace_rate=100."""
    changes = questions.parse_changes(settings)
    show(ask_all(lambda each: questions.trace(each, model, changes), model=model, only=replica), as_json)


@server.command("log")
def _log(settings: _Changes = None, replica: OneReplica = None, as_json: AsJson = False) -> None:
    """Show or change the log settings, such as log_verbose_level=1."""
    changes = questions.parse_changes(settings)
    show(ask_all(lambda each: questions.log(each, changes), only=replica), as_json)


@server.command("shared-memory")
def _shared_memory(replica: OneReplica = None, as_json: AsJson = False) -> None:
    """List the system and CUDA shared-memory regions that clients have registered."""
    rows = ask_all(questions.shared_memory, only=replica)
    show(rows, as_json, "kind", "name", "bytes", "key", "offset", "device")
