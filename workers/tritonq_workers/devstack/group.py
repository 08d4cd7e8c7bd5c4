"""Starts and stops the stack's processes together."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tritonq_workers.devstack.process import Process


@contextmanager
def running(*stages: Sequence[Process]) -> Iterator[None]:
    """Start each stage when the one before it is ready, and stop them in the opposite order."""
    for stage in stages:
        for process in stage:
            process.check_ports()  # A taken port should fail before anything is downloaded.
    with ExitStack() as started:
        for stage in stages:
            for process in stage:
                started.callback(process.stop)
                process.launch()
            for process in stage:
                process.wait_until_ready()
        yield


def interrupt_on_signals() -> None:
    """Makes SIGINT, SIGTERM and SIGHUP raise KeyboardInterrupt, so that `running` stops things in order."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
