"""Calls for which the worker does more than send the chunk: it pads the rows, or runs a processor on them."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tritonq.core.tensors import Array, Column
from tritonq_workers.execution.calls import Answers, Call, CallContext, UnaryCall, divided
from tritonq_workers.execution.runtime import Runtime
from tritonq_workers.planning.chunks import Chunk
from tritonq_workers.planning.padding import Padding, Untrimmable
from tritonq_workers.planning.returned import conform_returned
from tritonq_workers.planning.spec import ModelSpec, TensorSpec
from tritonq_workers.planning.view import per_row, view_of
from tritonq_workers.processors.pool import ProcessorPool
from tritonq_workers.processors.process import ProcessorError, ProcessorProcess
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.failures import CANCELED, Cause, Failure, ProcessorFault
from tritonq_workers.triton.replica import Replica
from tritonq_workers.triton.transport import CANCEL_GRACE_SECONDS

_log = logging.getLogger(__name__)


class Wrapping(NamedTuple):
    """What the worker does around a model's calls. Padding comes before the processor, and trimming after."""

    view: ModelSpec
    padding: Padding | None
    processor: ProcessorPool | None = None
    has_postprocess: bool = False

    @property
    def starter(self) -> Callable[[CallContext, Replica, Chunk, float], Call] | None:
        """What starts a chunk's call, or None if the usual kinds of call will do."""
        if self.processor:
            return partial(ProcessedCall, wrapping=self)
        return partial(PaddedCall, wrapping=self) if self.padding else None

    def pad(self, chunk: Chunk) -> Chunk:
        return self.padding.pad(chunk) if self.padding else chunk

    def trim(self, call: Call, outcome: Answers | Failure) -> Answers | Failure:
        if isinstance(outcome, Failure) or not self.padding:
            return outcome
        try:
            return self.padding.trim(call.chunk, outcome)
        except Untrimmable as why:
            return Failure(Cause.MALFORMED, str(why))


def wrapping_of(runtime: Runtime, model: str, spec: ModelSpec, settings: ModelSettings) -> Wrapping:
    """Raises `JobRejected` if the settings of `model` do not fit `spec`, the Triton model behind it."""
    declared = runtime.processors.declarations[model] if settings.processor else None
    view = view_of(spec, model, runtime.settings, declared)
    padding = Padding.of(view, settings)
    if declared is None:
        return Wrapping(view, padding)
    return Wrapping(view, padding, runtime.processors.pool(model), declared.has_postprocess)


class PaddedCall(UnaryCall):
    def __init__(
        self, context: CallContext, replica: Replica, chunk: Chunk, timeout: float, wrapping: Wrapping
    ) -> None:
        super().__init__(context, replica, wrapping.pad(chunk), timeout)
        self.chunk, self._wrapping = chunk, wrapping

    def outcome(self) -> Answers | Failure:
        return self._wrapping.trim(self, super().outcome())


class _ModelCall(UnaryCall):
    """The request between a processor's two steps. Its answer gets every check that any other gets."""

    def __init__(
        self,
        context: CallContext,
        replica: Replica,
        chunk: Chunk,
        timeout: float,
        on_end: Callable[[_ModelCall], None],
        for_postprocess: bool,
    ) -> None:
        self._on_end, self._for_postprocess, self.ended = on_end, for_postprocess, False
        super().__init__(context, replica, chunk, timeout)

    def _as_one_row(self, outputs: dict[str, Array]) -> dict[str, Array]:
        return outputs if self._for_postprocess else super()._as_one_row(outputs)

    def _report_end(self) -> None:
        self.heard_at, self.ended = self.context.clock(), True
        self.replica.count_call(-1)
        self._on_end(self)
        del self._on_end  # A cycle would keep the tensors until the next collection.


class ProcessedCall(Call):
    """Runs `preprocess`, the model and `postprocess` in turn. It costs no thread while it waits for any."""

    def __init__(
        self, context: CallContext, replica: Replica, chunk: Chunk, timeout: float, wrapping: Wrapping
    ) -> None:
        super().__init__(context, replica, chunk, timeout)
        assert wrapping.processor is not None
        self._wrapping, self._pool = wrapping, wrapping.processor
        self._model_call: _ModelCall | None = None
        self._model_inputs: dict[str, Array] = {}
        self._result: Answers | Failure | Exception | None = None
        self._lock = threading.Lock()
        replica.count_call(+1)
        self._pool.submit(partial(self._run, self._preprocess))

    @property
    def as_sent(self) -> Call:
        return self._model_call or self

    def _model_answered(self, call: _ModelCall) -> None:
        self._model_call = call
        self._pool.submit(partial(self._run, partial(self._postprocess, call)))

    def cancel(self) -> None:
        call = self._model_call
        if call is None or call.ended:
            self._end(CANCELED)
        elif self.context.clock() - call.sent_at > CANCEL_GRACE_SECONDS:
            call.cancel()

    def outcome(self) -> Answers | Failure:
        result = self._result
        assert result is not None
        if isinstance(result, ProcessorError):
            _log.warning("%s", f"{result}\n{result.traceback}".strip())
            return result.failure
        if isinstance(result, Exception):
            raise result
        self.whole, self.used_shared_memory = self.as_sent.whole, self.as_sent.used_shared_memory
        return self._wrapping.trim(self, result)

    def _run(self, step: Callable[[ProcessorProcess], None], process: ProcessorProcess) -> None:
        try:
            step(process)
        except Exception as error:
            self._end(error)

    def _preprocess(self, process: ProcessorProcess) -> None:
        if self._has_ended():
            return
        spec, inputs = (
            self.context.spec,
            _joined([s.tensors for s in self._wrapping.pad(self.chunk).segments]),
        )
        wanted = spec.inputs if spec.max_batch_size else per_row(spec.inputs)
        for name, column in self._call(process, "preprocess", wanted, inputs).items():
            if isinstance(column, list):
                raise process.misbehaved("preprocess", f"the rows of {name!r} differ in shape: pad them")
            self._model_inputs[name] = column
        segments = [replace(s, tensors=own) for s, own in divided(self._model_inputs, self.chunk)]
        request = self.context.request
        asked = (
            () if self._wrapping.has_postprocess else request.outputs or tuple(self._wrapping.view.outputs)
        )
        context = self.context._replace(request=request._replace(outputs=asked))
        if not self._has_ended():
            chunk = replace(self.chunk, segments=segments)
            self._model_call = _ModelCall(
                context,
                self.replica,
                chunk,
                self._timeout,
                self._model_answered,
                self._wrapping.has_postprocess,
            )

    def _postprocess(self, call: _ModelCall, process: ProcessorProcess) -> None:
        outcome = call.outcome()
        if isinstance(outcome, Failure):
            self._end(outcome)
        elif not self._wrapping.has_postprocess:
            self._end(
                [(own, outputs) for own, (_, outputs) in zip(self.chunk.segments, outcome, strict=True)]
            )
        elif not self._has_ended():
            outputs, view = _joined([outputs for _, outputs in outcome]), self._wrapping.view
            columns = self._call(process, "postprocess", view.outputs, outputs, self._model_inputs)
            asked = self.context.request.outputs or columns
            self._end(_answers({name: columns[name] for name in asked if name in columns}, self.chunk))

    def _call(
        self, process: ProcessorProcess, method: str, wanted: Mapping[str, TensorSpec], *arguments: object
    ) -> dict[str, Column]:
        try:
            returned = process.call(method, arguments, self._has_ended)
        except ProcessorError as error:
            # A row that fails alone is blamed at once. A crash may be chance, so it gets a second try.
            has_crashed = error.failure.in_processor is ProcessorFault.CRASHED
            if self.chunk.size > 1 or not has_crashed or self._has_ended():
                raise
            returned = process.call(method, arguments, self._has_ended)
        try:
            return conform_returned(returned, wanted, self.chunk.size)
        except ValueError as why:
            raise process.misbehaved(method, str(why)) from None

    def _has_ended(self) -> bool:
        return self._result is not None

    def _end(self, result: Answers | Failure | Exception) -> None:
        with self._lock:
            if self._has_ended():
                return
            self._result = result
        self._report_end()


def _joined(parts: list[dict[str, Array]]) -> dict[str, Array]:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _answers(columns: dict[str, Column], chunk: Chunk) -> Answers:
    """Divides the outputs among the chunk's segments, or among its rows if their shapes differ."""
    arrays = {name: column for name, column in columns.items() if not isinstance(column, list)}
    if len(arrays) == len(columns):
        return divided(arrays, chunk)
    return [
        (row, {name: c[at][None] if isinstance(c, list) else c[at : at + 1] for name, c in columns.items()})
        for at, row in enumerate(chunk.single_rows())
    ]
