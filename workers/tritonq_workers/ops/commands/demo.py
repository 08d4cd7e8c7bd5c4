"""`tritonq demo`: search Python's standard library by meaning, on a stack of its own."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from tritonq import Client, InvalidInput, WaitTimeout
from tritonq_workers.devstack.cache import say
from tritonq_workers.devstack.demo.docstrings import docstring_summaries
from tritonq_workers.devstack.demo.repository import build_repository, worker_env
from tritonq_workers.devstack.group import interrupt_on_signals
from tritonq_workers.testing import Stack, StackError

_QUERIES = [
    "delete a folder and everything in it",
    "turn an object into JSON text",
    "split a long paragraph into short lines",
    "start a shell command and capture its output",
]


def demo(
    queries: Annotated[list[str] | None, typer.Argument(help="What to look for, in plain words.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="How many docstring summaries to embed.")] = 2000,
    save: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write names, texts and embeddings to this .npz file.")
    ] = None,
) -> None:
    """Embed the standard library's docstrings through Redis, Celery and Triton, and search them."""
    interrupt_on_signals()
    if save and not save.parent.is_dir():
        raise InvalidInput(f"cannot save to {save}: there is no folder {save.parent}")
    queries = queries or _QUERIES

    with TemporaryDirectory(prefix="tritonq-demo-") as folder:
        models = build_repository(Path(folder))
        entries = docstring_summaries(rows)
        if not entries:
            raise StackError("this Python has no source of its standard library, which is the demo's input")
        names, texts = map(list, zip(*entries, strict=True))
        say("Starting Redis, Triton and a worker ...")
        with Stack(models, env=worker_env()) as stack, stack.client() as client:
            embeddings = _embed(client, texts)
            asked = client.infer("minilm", {"TEXT": queries}, timeout=120)["EMBEDDING"]

    for query, similarity in zip(queries, asked @ embeddings.T, strict=True):
        print(f"\n{query}")
        for row in np.argsort(-similarity)[:3]:
            print(f"  {similarity[row]:.2f}  {names[row]:<32} {shorten(texts[row], 70)}")
    if save:
        np.savez(save, names=names, texts=texts, embeddings=embeddings)


def _embed(client: Client, texts: list[str]) -> NDArray[Any]:
    began = time.perf_counter()
    job = client.submit("minilm", {"TEXT": texts}, deadline=1800)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
        line = bar.add_task("Embedding", total=len(texts))
        while True:
            try:
                embeddings: NDArray[Any] = job.result(timeout=0.2)["EMBEDDING"]
                break
            except WaitTimeout:
                status = job.status()
                bar.update(line, completed=status.rows_done, description=escape(status.detail or "Embedding"))
        bar.update(line, completed=len(texts), description="Embedding")
    seconds = time.perf_counter() - began
    print(f"Embedded {len(texts):,} summaries in {seconds:.1f} s: {len(texts) / seconds:,.0f} rows/s")
    return embeddings
