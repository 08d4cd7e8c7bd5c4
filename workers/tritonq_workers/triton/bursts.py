"""Divides a burst into its requests, and joins their answers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from tritonq_workers.triton.failures import Cause, Failure, TritonError
from tritonq_workers.triton.transport import InferRequest, InferResponse, Pending

T = TypeVar("T")
R = TypeVar("R")
_UNLIKE = Failure(Cause.FAULT, "the answers to equal batches differ in shape or type")


class AllCalls(Generic[T, R]):
    """Ends when all of several calls have. It fails if any does, and otherwise combines their results."""

    def __init__(self, calls: Sequence[Pending[T]], combine: Callable[[list[T]], R]) -> None:
        self._calls, self._combine = calls, combine

    def result(self) -> R:
        return self._combine([call.result() for call in self._calls])

    def done(self) -> bool:
        return all(call.done() for call in self._calls)

    def cancel(self) -> None:
        for call in self._calls:
            call.cancel()

    def on_done(self, callback: Callable[[], object]) -> None:
        """Waits for the last call first. The others have usually ended by then, so they wake no thread."""
        if running := next((call for call in reversed(self._calls) if not call.done()), None):
            running.on_done(partial(self.on_done, callback))
        else:
            callback()


def requests_in(burst: InferRequest) -> list[InferRequest]:
    (inputs,) = burst.inputs
    rows = len(next(iter(inputs.values()))) // burst.batches
    return [
        burst._replace(inputs=[{name: array[at : at + rows] for name, array in inputs.items()}], batches=1)
        for at in range(0, rows * burst.batches, rows)
    ]


def joined(responses: Sequence[InferResponse]) -> InferResponse:
    """Joins outputs along axis 0. They must have equal shapes, or one batch could get another's rows."""
    first, *others = responses
    if not others:
        return first
    forms = [{name: (array.dtype, array.shape) for name, array in each.outputs.items()} for each in responses]
    if forms.count(forms[0]) < len(forms) or not all(array.ndim for array in first.outputs.values()):
        raise TritonError(_UNLIKE)
    outputs = {name: np.concatenate([each.outputs[name] for each in responses]) for name in first.outputs}
    return first._replace(outputs=outputs)
