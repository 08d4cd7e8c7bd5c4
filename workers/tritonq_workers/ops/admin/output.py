"""Shows the replicas' answers. Whatever Triton says stays text."""

import json
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tritonq.cli.terminal import say
from tritonq.core.text import one_line
from tritonq_workers.ops.admin.asking import Row

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OneReplica = Annotated[
    str | None, typer.Option("--replica", metavar="ADDRESS", help="Ask this replica alone.")
]
_Command = Callable[[str | None, bool], None]


def default_command(group: typer.Typer) -> Callable[[_Command], _Command]:
    """Makes a command the one that its group runs when none is named."""

    def register(command: _Command) -> _Command:
        @group.callback(invoke_without_command=True)
        def bare(context: typer.Context, replica: OneReplica = None, as_json: AsJson = False) -> None:
            if context.invoked_subcommand is None:
                command(replica, as_json)
            elif replica or as_json:
                raise typer.BadParameter(f"put the options after `{context.invoked_subcommand}`")

        return command

    return register


def show(rows: Sequence[Row], as_json: bool, *columns: str) -> None:
    """A table of these columns, or else a list of each row's fields. Exits with 1 if a replica failed."""
    answers = [row for row in rows if "error" not in row]
    if as_json:
        print(json.dumps(rows, indent=2))
    elif not columns:
        _print_fields(answers)
    elif answers or not rows:
        _print_table(answers, ("replica", *columns))
    for row in rows:
        if "error" in row:
            say(f"Triton at {row['replica']}: {row['error']}")
    if len(answers) < len(rows):
        raise typer.Exit(1)


def _print_table(rows: Sequence[Row], columns: Sequence[str]) -> None:
    table = Table(*(Column(name.upper(), overflow="fold") for name in columns), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_text(row.get(name))) for name in columns))
    # In a pipe, a row stays on one line.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def _print_fields(rows: Sequence[Row]) -> None:
    """Replicas with the same answer are shown together, so that one that differs stands out."""
    by_answer: dict[str, list[str]] = {}
    for row in rows:
        fields = {name: value for name, value in row.items() if name != "replica"}
        width = max(map(len, fields), default=0)
        lines = [
            f"  {one_line(name) if number == 0 else '':<{width}}  {line}".rstrip()
            for name, value in fields.items()
            for number, line in enumerate(_lines(value))
        ]
        by_answer.setdefault("\n".join(lines), []).append(row["replica"])
    for text, replicas in by_answer.items():
        typer.secho(", ".join(replicas), bold=True)
        print(text)


def _lines(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [f"{one_line(name)}: {_text(each)}" for name, each in value.items()]
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [" ".join(map(_text, each.values())) for each in value]
    if isinstance(value, list):
        return [", ".join(map(_text, value))]
    return [_text(value)]


def _text(value: Any) -> str:
    return "" if value is None else one_line(value if isinstance(value, str) else json.dumps(value))
