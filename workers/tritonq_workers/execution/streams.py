"""Calls with several responses: a decoupled model's row, and a stateful model's sequence."""

import contextlib
import secrets
import threading
from dataclasses import replace
from typing import Any, NamedTuple

from tritonq.core.codec import SequenceId
from tritonq.core.tensors import Array
from tritonq_workers.execution.calls import Answers, Call, CallContext
from tritonq_workers.planning.chunks import Chunk, Segment
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.triton.failures import CANCELED, Cause, Failure, TritonError
from tritonq_workers.triton.replica import Replica
from tritonq_workers.triton.transport import (
    CANCEL_GRACE_SECONDS,
    InferRequest,
    InferResponse,
    Pending,
    Stream,
)

_FREE_SLOT_SECONDS = 2.0
_CLOSE_SECONDS = 1.0
"""How long Triton has to end a stream after its last response or its error. Then the stream is canceled."""


class DecoupledResponse(NamedTuple):
    call: Call
    outputs: dict[str, Array]
    parameters: dict[str, Any]
    final: bool


class _StreamCall(Call):
    """Each chunk gets its own stream and thread, so an error or a cancellation concerns that chunk alone."""

    def __init__(self, context: CallContext, replica: Replica, chunk: Chunk, timeout: float) -> None:
        super().__init__(context, replica, chunk, timeout)
        self._outcome: Answers | Failure = Failure(Cause.FAULT, "the stream ended early")
        self._overdue, self._received = False, 0
        self._close_by: float | None = None
        self._stream = self._open()
        replica.count_call(+1)
        self._thread = threading.Thread(target=self._run, name="tritonq-stream", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # The process has no threads left.
            self._stream.cancel()
            replica.count_call(-1)
            raise

    def outcome(self) -> Answers | Failure:
        return self._outcome

    def cancel(self) -> None:
        self._stream.cancel()

    def check_timeout(self) -> None:
        if self.context.clock() > (self._close_by or self.heard_at + self._timeout):
            self._overdue = True
            self.cancel()

    def _open(self) -> Stream:
        return self.replica.transport.open_stream(self.context.request.headers, self._time_left)

    def _exchange(self) -> Answers:
        raise NotImplementedError

    def _close(self) -> None:
        self._stream.close()

    def _run(self) -> None:
        try:
            self._outcome = self._exchange()
        except TritonError as error:
            failure = self._timed_out() if self._overdue else error.failure
            self._outcome = replace(failure, step=self._received)
        finally:
            self._close_by = self.context.clock() + _CLOSE_SECONDS
            self._close()
            self._report_end()

    def _receive(self) -> InferResponse:
        response = self._stream.receive()
        self.heard_at = self.context.clock()
        return response

    def _request(self, row: Segment, **parameters: bool | int | str) -> InferRequest:
        has_axis_0 = self.context.spec.max_batch_size or self.whole
        tensors = row.tensors if has_axis_0 else {name: array[0, ...] for name, array in row.tensors.items()}
        request = self.context.request
        return request._replace(inputs=[tensors], parameters={**request.parameters, **parameters})


class DecoupledCall(_StreamCall):
    """Puts each response in the task's inbox as it arrives."""

    def _exchange(self) -> Answers:
        self._stream.send(self._request(self.chunk.segments[0], triton_enable_empty_final_response=True))
        final = False
        while not final:
            outputs, parameters = self._receive()
            final = parameters.pop("triton_final_response", False)
            if self.context.spec.max_batch_size:
                outputs = {name: a[0, ...] if a.shape[:1] == (1,) else a for name, a in outputs.items()}
            if outputs or parameters or final:
                self.context.inbox.put(DecoupledResponse(self, outputs, parameters, final))
            self._received += 1
        return []


class SequenceCall(_StreamCall):
    """Sends one step at a time, so that no step runs after a bad one, and canceling is quick."""

    def _open(self) -> Stream:
        # Streaming both kinds of model at once, Triton 2.51 can mark an early response as final, and crash.
        if not self.context.pool.has_streams or self.context.pool.may_serve_decoupled(self.replica):
            return _UnaryStream(self.replica, self._timeout)
        return super()._open()

    def join(self) -> None:
        self._thread.join(CANCEL_GRACE_SECONDS)
        self.cancel()
        self._thread.join(2 * _FREE_SLOT_SECONDS)

    def _exchange(self) -> Answers:
        self._id = (
            _new_sequence_id(self.context.spec) if self.chunk.sequence_id is None else self.chunk.sequence_id
        )
        answers: Answers = []
        for step in self.chunk.single_rows():
            self._stream.send(self._step(step, start=not answers, end=len(answers) == self.chunk.size - 1))
            outputs = self._receive().outputs
            if not self.context.spec.max_batch_size:
                outputs = {name: array[None] for name, array in outputs.items()}
            answers.append((step, self._as_one_row(outputs)))
            self._received += 1
        return answers

    def _step(self, row: Segment, *, start: bool, end: bool) -> InferRequest:
        return self._request(row, sequence_id=self._id, sequence_start=start, sequence_end=end)

    def _close(self) -> None:
        super()._close()
        if isinstance(self._outcome, Failure):
            # Only END frees the sequence's slot at once. Triton refuses it if the sequence is already gone.
            with contextlib.suppress(TritonError):
                end = self._step(next(self.chunk.single_rows()), start=False, end=True)
                self.replica.transport.infer(end, _FREE_SLOT_SECONDS).result()


class _UnaryStream:
    """Sends each step of a sequence as a call of its own."""

    def __init__(self, replica: Replica, timeout: float) -> None:
        self._transport, self._timeout, self._canceled = replica.transport, timeout, False
        self._pending: Pending[InferResponse] | None = None

    def send(self, request: InferRequest) -> None:
        if self._canceled:
            raise TritonError(CANCELED)
        self._pending = self._transport.infer(request, self._timeout)

    def receive(self) -> InferResponse:
        assert self._pending is not None
        return self._pending.result()

    def cancel(self) -> None:
        """The first call only stops further steps, so that an answer that is about to come still can."""
        if self._canceled and self._pending:
            self._pending.cancel()
        self._canceled = True

    def close(self) -> None:
        pass


def _new_sequence_id(spec: ModelSpec) -> SequenceId:
    if spec.sequence_id_type == "BYTES":
        # The longest allowed: Triton pads a shorter one, and its Python backend then refuses the tensor.
        return secrets.token_hex(64)
    return 1 + secrets.randbelow(2**31 - 1 if spec.sequence_id_type in ("INT32", "UINT32") else 2**63 - 1)
