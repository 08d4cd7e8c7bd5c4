"""Processes that start and stop together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tritonq_workers.devstack.process import Process


@contextmanager
def running(*stages: Sequence[Process]) -> Iterator[None]:
    """Start each stage when the one before it is ready, and stop them in the opposite order."""
    for stage in stages:
        for process in stage:
            process.check_ports()  # Before any download.
    with ExitStack() as started:
        for stage in stages:
            for process in stage:
                started.callback(process.stop)
                process.launch()
            for process in stage:
                process.wait_until_ready()
        yield
