"""The program that holds one instance of a processor, and runs its methods for the worker that started it.

It imports little, so that a replacement starts quickly. Its socket leads only to its parent.
"""

import contextlib
import ctypes
import faulthandler
import pkgutil
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritonq_workers.processing import Processor, TensorSpec
from tritonq_workers.processors import channel

RETURNED, RAISED, MALFORMED = "returned", "raised", "malformed"
"""A reply is one of these, then the value or a message, and then a traceback or an empty string."""
_PR_SET_PDEATHSIG = 1


class _Malformed(Exception):
    """The processor does not keep to its interface. The message says how."""


class _Host:
    _processor: Processor

    def load(self, target: str, arguments: dict[str, Any], path: list[str]) -> tuple[Any, Any, bool]:
        """Returns the processor's declared inputs and outputs, and whether it has a `postprocess`."""
        sys.path[:] = path
        kind = pkgutil.resolve_name(target)
        if not (isinstance(kind, type) and issubclass(kind, Processor)):
            raise _Malformed("it is not a subclass of tritonq_workers.processing.Processor")
        self._processor = made = kind(**arguments)
        return _declared(made.inputs), _declared(made.outputs), kind.postprocess is not Processor.postprocess

    def run(self, method: str, *arguments: dict[str, NDArray[Any]]) -> dict[str, Any]:
        writable = [{name: np.require(a, requirements="W") for name, a in each.items()} for each in arguments]
        returned = getattr(self._processor, method)(*writable)
        if not isinstance(returned, Mapping):
            raise _Malformed(f"a {type(returned).__name__} is not a dict of arrays")
        return {str(name): _column(name, value) for name, value in returned.items()}


def _declared(tensors: object) -> dict[str, tuple[str, tuple[int, ...], bool]]:
    def is_valid(spec: object) -> bool:
        if not (isinstance(spec, TensorSpec) and isinstance(spec.dims, list | tuple)):
            return False
        return all(isinstance(dim, int | np.integer) and dim >= -1 for dim in spec.dims)

    if not (isinstance(tensors, Mapping) and all(map(is_valid, tensors.values()))):
        raise _Malformed("declare its inputs and outputs in the form {'X': TensorSpec('FP32', [3, -1])}")
    return {
        str(name): (str(spec.datatype), tuple(map(int, spec.dims)), bool(spec.optional))
        for name, spec in tensors.items()
    }


def _column(name: str, value: Any) -> NDArray[Any] | list[NDArray[Any]]:
    """Returns only NumPy's own types, so that the worker never has to import the processor's libraries."""
    try:
        return _array(name, value)
    except ValueError:  # Its rows have different shapes.
        return [_array(name, row) for row in value]


def _array(name: str, value: Any) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype.kind not in "SUOT":
        return array
    texts = np.array(value, dtype=object)  # NumPy's own strings would lose their trailing NULs.
    for at, text in np.ndenumerate(texts):
        if not isinstance(text, str | bytes):
            raise _Malformed(f"{name!r} holds a {type(text).__name__}, where a tensor has numbers or text")
        texts[at] = text.encode() if isinstance(text, str) else bytes(text)
    return texts


def _reply(run: Callable[[], Any]) -> tuple[str, Any, str]:
    try:
        return RETURNED, run(), ""
    except _Malformed as error:
        return MALFORMED, str(error), ""
    except (Exception, SystemExit) as error:
        return RAISED, f"{type(error).__name__}: {error}", traceback.format_exc()


def main() -> None:
    # A signal to the whole process group is meant for the worker, whose rows must not get the blame.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # Elsewhere, a child that hangs outlives its worker until the timeout.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    host = _Host()
    with socket.socket(fileno=int(sys.argv[1])) as parent, contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments, timeout = channel.receive(parent)
            # This ends a hang even if it holds the GIL, and logs where it was.
            faulthandler.dump_traceback_later(timeout, exit=True)
            run = host.load if method == "load" else partial(host.run, method)
            reply = _reply(partial(run, *arguments))
            faulthandler.cancel_dump_traceback_later()
            channel.send(parent, reply)


if __name__ == "__main__":
    main()
