"""`tritonq stats`."""

import contextlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Annotated

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tritonq.cli.terminal import say
from tritonq.client.stats import ModelStats, Stats, stats_json
from tritonq.client.sync_client import Client
from tritonq.core.errors import StoreUnavailable
from tritonq.core.text import one_line

_REFRESH_SECONDS = 2.0
_Columns = dict[str, Callable[[ModelStats], str]]
# Two tables, so that each fits 80 columns.
_LOAD: _Columns = {
    "Rows/s": lambda model: _rate(model.rows_per_second),
    "Jobs/s": lambda model: _rate(model.jobs_per_second),
    "Backlog jobs": lambda model: f"{model.backlog_jobs:,}",
    "Backlog rows": lambda model: f"{model.backlog_rows:,}",
    "Oldest wait": lambda model: _duration(model.oldest_wait),
}
_LATENCY: _Columns = {
    "Wait p50": lambda model: _duration(model.wait_p50),
    "p95": lambda model: _duration(model.wait_p95),
    "Run p50": lambda model: _duration(model.run_p50),
    " p95": lambda model: _duration(model.run_p95),
    "Fill": lambda model: "-" if model.chunk_fill is None else f"{model.chunk_fill:.0%}",
    "Retries": lambda model: f"{model.recent.retries:,}",
    "Failures": lambda model: f"{model.recent.failed + model.recent.timed_out:,}",
}


def stats(
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every 2 seconds, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, one line a reading.")] = False,
) -> None:
    """Show each model's throughput, backlog and waiting times."""
    console = Console(width=None if sys.stdout.isatty() else 1000)
    with Client() as client, contextlib.suppress(KeyboardInterrupt):
        readings = _readings(client) if watch else [client.stats()]
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for reading in readings:
                    live.update(_report(reading), refresh=True)
            return
        for reading in readings:
            if as_json:
                print(json.dumps(stats_json(reading)), flush=True)
            else:
                console.print(_report(reading))


def _readings(client: Client) -> Iterator[Stats]:
    """Yields stats forever. After the first reading, a Redis outage is reported and does not end the loop."""
    yield client.stats()
    while True:
        time.sleep(_REFRESH_SECONDS)
        try:
            yield client.stats()
        except StoreUnavailable as error:
            say(str(error))


def _report(stats: Stats) -> RenderableType:
    busy = {name: m for name, m in stats.models.items() if m.backlog_jobs or any(vars(m.recent).values())}
    parts: list[RenderableType] = [_text(f"The last minute, at {stats.at.astimezone():%H:%M:%S}"), ""]
    if busy:
        parts += [_table(_LOAD, busy), "", _table(_LATENCY, busy), ""]
    parts += [_text(f"{name} waits: {each.detail}", "yellow") for name, each in busy.items() if each.detail]
    if idle := [name for name in stats.models if name not in busy]:
        parts.append(_text(f"Idle: {', '.join(idle)}"))
    elif not busy:
        parts.append(_text("No models yet: they appear once a worker has reached Triton."))
    parts.append(_text(f"Workers: {stats.workers}", "" if stats.workers else "red"))
    for address, replica in stats.replicas.items():
        health = f"up, models ready: {len(replica.models)}" if replica.up else f"down: {replica.problem}"
        parts.append(_text(f"Triton {address}: {health}", "" if replica.up else "red"))
    return Group(*parts)


def _table(columns: _Columns, models: dict[str, ModelStats]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("Model", overflow="fold")
    for title in columns:
        table.add_column(title, justify="right", no_wrap=True)
    for name, model in models.items():
        table.add_row(_text(name), *(cell(model) for cell in columns.values()))
    return table


def _text(text: str, style: str = "") -> Text:
    """Returns text with markup and escape codes disabled, because names and reasons come from Triton."""
    return Text(one_line(text), style)


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or not value else f"{value:.2f}"


def _duration(seconds: float | None) -> str:
    if not seconds:
        return "-"
    if seconds < 1:
        return f"{math.ceil(1000 * seconds)} ms"
    return f"{seconds:.1f} s" if seconds < 100 else f"{seconds / 60:,.1f} min"
