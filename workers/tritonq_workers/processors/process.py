"""The worker's side of one child process that holds a processor."""

import contextlib
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from tritonq.core.tensors import DTYPES
from tritonq_workers.planning.spec import TensorSpec
from tritonq_workers.planning.view import Declaration
from tritonq_workers.processors import channel, child
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.failures import LONGEST_MESSAGE, Cause, Failure, ProcessorFault

POLL_SECONDS = 0.1
_START_SECONDS, _EXIT_SECONDS = 300.0, 1.0
_UNWANTED_SECONDS = 1.0
"""How long a step may run if nobody wants its answer. A new process costs more than most steps."""
_CAUSES = {ProcessorFault.UNUSABLE: Cause.MALFORMED, ProcessorFault.NOT_LOADED: Cause.BUSY}


class ProcessorError(Exception):
    """A processor gave no usable answer. `traceback` is for the log."""

    def __init__(self, fault: ProcessorFault, message: str, traceback: str = "") -> None:
        super().__init__(message)
        storable = message[:LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
        self.failure = Failure(_CAUSES.get(fault, Cause.INVALID), storable, in_processor=fault)
        self.traceback = traceback


class ProcessorProcess:
    """Starts its child when it is needed, and again after the child has died. One thread uses it."""

    def __init__(self, settings: ModelSettings, while_waiting: Callable[[], None]) -> None:
        self._settings, self._while_waiting = settings, while_waiting
        self._child: subprocess.Popen[bytes] | None = None
        self.name = f"processor {settings.processor!r}"

    def start(self) -> Declaration:
        self.close()
        subject = f"{self.name} cannot be loaded"
        try:
            self._socket, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-P", "-m", child.__name__, str(theirs.fileno())]
                self._child = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
            arguments = (
                self._settings.processor,
                self._settings.processor_args,
                [*sys.path, str(Path.cwd())],
            )
            timeout = max(_START_SECONDS, self._settings.request_timeout)
            kind, value, traceback = self._exchange("load", arguments, timeout, "it", lambda: False)
            if kind != child.RETURNED:
                raise ProcessorError(ProcessorFault.UNUSABLE, value, traceback)
            inputs, outputs, has_postprocess = value
            return Declaration(_tensors(inputs), _tensors(outputs), has_postprocess)
        except (ProcessorError, OSError) as error:
            self.close()
            traceback = getattr(error, "traceback", "")
            raise ProcessorError(ProcessorFault.NOT_LOADED, f"{subject}: {error}", traceback) from None

    def call(self, method: str, arguments: tuple[Any, ...], is_unwanted: Callable[[], bool]) -> Any:
        """Returns what the processor's method returned, as arrays."""
        if self._child is None or self._child.poll() is not None:
            self.start()
        subject, timeout = f"{method} of {self.name}", self._settings.request_timeout
        kind, value, traceback = self._exchange(method, arguments, timeout, subject, is_unwanted)
        if kind == child.RAISED:
            raise ProcessorError(ProcessorFault.RAISED, f"{subject} raised {value}", traceback)
        if kind == child.MALFORMED:
            raise self.misbehaved(method, value)
        return value

    def misbehaved(self, method: str, how: str) -> ProcessorError:
        return ProcessorError(ProcessorFault.UNUSABLE, f"{method} of {self.name} gave a wrong answer: {how}")

    def close(self) -> int | None:
        """Ends the child, and returns its exit code."""
        process, self._child = self._child, None
        if process is None:
            return None
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(_EXIT_SECONDS)
        process.kill()
        return process.wait()

    def _exchange(
        self,
        method: str,
        arguments: tuple[Any, ...],
        timeout: float,
        subject: str,
        is_unwanted: Callable[[], bool],
    ) -> Any:
        sent_at = time.monotonic()
        with contextlib.suppress(EOFError, OSError):
            channel.send(self._socket, (method, arguments, timeout))
            # The child ends itself at the timeout, so the later limit here is only for one that is stopped.
            while not (answered := wait([self._socket], POLL_SECONDS)):
                if time.monotonic() - sent_at > (
                    _UNWANTED_SECONDS if is_unwanted() else timeout + _EXIT_SECONDS
                ):
                    break
                self._while_waiting()
            if answered:
                return channel.receive(self._socket)
        is_late, code = time.monotonic() - sent_at >= timeout, self.close() or 0
        if is_late:
            message = f"{subject} gave no answer within {timeout:g} s (request_timeout)"
            raise ProcessorError(ProcessorFault.HUNG, message)
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        raise ProcessorError(ProcessorFault.CRASHED, f"{subject} crashed its process ({how})")


def _tensors(declared: dict[str, tuple[str, tuple[int, ...], bool]]) -> dict[str, TensorSpec]:
    for name, (datatype, *_) in declared.items():
        if datatype not in DTYPES:
            message = f"{name!r} has the unknown datatype {datatype!r}: use one of {', '.join(DTYPES)}"
            raise ProcessorError(ProcessorFault.UNUSABLE, message)
    return {name: TensorSpec(name, *fields) for name, fields in declared.items()}
