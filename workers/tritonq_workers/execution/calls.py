"""A chunk on its way through Triton, and the usual kind of call: one request with one answer."""

from __future__ import annotations

import queue
from collections.abc import Callable
from typing import Any, NamedTuple

from tritonq.core.tensors import Array
from tritonq_workers.execution.sharing import Sharing
from tritonq_workers.planning.chunks import Chunk, ChunkKind, Clock, Segment
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.triton.failures import Cause, Failure, TritonError
from tritonq_workers.triton.pool import ReplicaPool
from tritonq_workers.triton.replica import Replica
from tritonq_workers.triton.transport import CANCEL_GRACE_SECONDS, InferRequest, SharedMemoryResponse

Answers = list[tuple[Segment, dict[str, Array]]]


class CallContext(NamedTuple):
    """What all the calls of a task have in common."""

    spec: ModelSpec
    pool: ReplicaPool
    request: InferRequest
    """A request with everything but its inputs and its job's parameters."""
    inbox: queue.SimpleQueue[Any]
    clock: Clock
    sharing: Sharing | None = None
    """A probe has none. It repeats a known row, so its answer is no new evidence."""
    start_wrapped: Callable[[CallContext, Replica, Chunk, float], Call] | None = None
    """Starts the call for a job's chunk, if the model has padding or a processor."""


class Call:
    """One chunk on one replica. When the call ends, it puts itself in the task's inbox."""

    def __init__(self, context: CallContext, replica: Replica, chunk: Chunk, timeout: float) -> None:
        self.context, self.replica, self.chunk = context, replica, chunk
        self.sent_at = self.heard_at = context.clock()
        self.whole = chunk.kind is ChunkKind.WHOLE
        """The answer is the job's result as it stands, whatever its axis 0 is."""
        self.responses_stored = 0
        self.used_shared_memory = False
        self._timeout = timeout
        last_deadline = max([segment.job.deadline for segment in chunk.segments])
        self._time_left = last_deadline - self.sent_at + CANCEL_GRACE_SECONDS

    @property
    def as_sent(self) -> Call:
        """The call whose rows are those that Triton got. It is another only behind a processor."""
        return self

    def outcome(self) -> Answers | Failure:
        raise NotImplementedError

    def cancel(self) -> None:
        raise NotImplementedError

    def check_timeout(self) -> None:
        """Cancels a stream whose next response is overdue. Other calls time out by themselves."""

    def join(self) -> None:
        """Waits until a canceled call has freed what it holds in Triton."""

    def _as_one_row(self, outputs: dict[str, Array]) -> dict[str, Array]:
        """Returns the answer to a request of one row in the form to store, whatever its shape.

        If the row is all of its job, the answer stays as it is, and sets `whole` if axis 0 is not that row.
        Otherwise each output whose axis 0 has another length gets a new axis 0 for the row.
        """
        if self.chunk.job.record.rows == 1:
            self.whole = _misaligned(outputs, 1) is not None
            return outputs
        return {name: array if array.shape[:1] == (1,) else array[None] for name, array in outputs.items()}

    def _timed_out(self) -> Failure:
        return Failure(Cause.TIMEOUT, f"Triton gave no answer within {self._timeout:g} s (request_timeout)")

    def _report_end(self) -> None:
        self.heard_at = self.context.clock()
        self.replica.count_call(-self.chunk.batches)
        self.context.inbox.put(self)


class UnaryCall(Call):
    def __init__(self, context: CallContext, replica: Replica, chunk: Chunk, timeout: float) -> None:
        super().__init__(context, replica, chunk, timeout)
        spec, inputs = context.spec, [segment.tensors for segment in chunk.segments]
        self._outputs_lack_row_axis = False
        if (spec.one_row_requests or not spec.max_batch_size) and (
            bare := _without_row_axis(inputs[0], spec)
        ):
            has_required = any(not spec.inputs[name].optional for name in bare)
            self._outputs_lack_row_axis = not spec.max_batch_size and (
                has_required or len(bare) == len(inputs[0])
            )
            inputs = [inputs[0] | bare]
        request = context.request._replace(inputs=inputs, spec=spec, batches=chunk.batches)
        self._pending = replica.transport.infer(request, min(timeout, self._time_left))
        replica.count_call(+chunk.batches)
        self._pending.on_done(self._report_end)

    def cancel(self) -> None:
        self._pending.cancel()

    def outcome(self) -> Answers | Failure:
        try:
            response = self._pending.result()
        except TritonError as error:
            is_our_timeout = error.failure.cause is Cause.TIMEOUT and not error.failure.from_proxy
            return self._timed_out() if is_our_timeout else error.failure
        outputs, self.used_shared_memory = response.outputs, isinstance(response, SharedMemoryResponse)
        chunk, sharing, asked = self.chunk, self.context.sharing, self.context.request.outputs
        if self._outputs_lack_row_axis:
            outputs = {name: array[None] for name, array in outputs.items()}
        if self.whole:
            return [(chunk.segments[0], outputs)]
        if name := _misaligned(outputs, chunk.size):
            if sharing:
                sharing.note_misaligned()
            if chunk.size == 1:
                return [(chunk.segments[0], self._as_one_row(outputs))]
            return Failure(
                Cause.MALFORMED,
                f"output {name!r} has shape {list(outputs[name].shape)} for a chunk of {chunk.size} rows, so "
                "its rows cannot be matched to the input's: pass batch_size=1 to get each row's own answer",
            )
        if sharing:
            if not sharing.is_allowed(asked) and any(each.job is not chunk.job for each in chunk.segments):
                return Failure(Cause.MALFORMED, "the model's answers can no longer be divided among jobs")
            sharing.note_aligned(asked)
        return divided(outputs, chunk)


def _without_row_axis(row: dict[str, Array], spec: ModelSpec) -> dict[str, Array]:
    """Returns those tensors of a single row that the model takes with no axis for rows."""
    return {
        name: array[0, ...]
        for name, array in row.items()
        if (spec.inputs[name].is_shape_tensor or not spec.max_batch_size)
        and array.ndim > len(spec.inputs[name].dims)
    }


def _misaligned(outputs: dict[str, Array], rows: int) -> str | None:
    """Returns the name of an output whose axis 0 is not these rows, if there is one."""
    return next((name for name, array in outputs.items() if array.shape[:1] != (rows,)), None)


def divided(outputs: dict[str, Array], chunk: Chunk) -> Answers:
    if len(chunk.segments) == 1:
        return [(chunk.segments[0], outputs)]
    answers, start = [], 0
    for segment in chunk.segments:
        stop = start + segment.size
        answers.append((segment, {name: array[start:stop] for name, array in outputs.items()}))
        start = stop
    return answers
