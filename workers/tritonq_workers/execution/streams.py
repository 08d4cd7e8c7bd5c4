"""Calls over a gRPC stream: a decoupled model's row, and a stateful model's sequence."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from tritonq.core.codec import Label
from tritonq.core.tensors import Array
from tritonq_workers.execution.calls import YOUNG_SECONDS, Answers, Call, Route, check_rows, no_answer
from tritonq_workers.planning.chunks import Chunk, Kind, Segment
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.triton.failures import Cause, Failure, classify
from tritonq_workers.triton.grpc import wire
from tritonq_workers.triton.replica import Replica, failure_of

_FREE_SLOT_SECONDS = 2.0
_WITH_FINAL_RESPONSE = wire.request_parameters(triton_enable_empty_final_response=True)


@dataclass(frozen=True)
class Response:
    """One of a decoupled model's responses. The call itself is reported when it ends."""

    call: Call
    index: int
    outputs: dict[str, Array]
    parameters: dict[str, Any]
    final: bool


class _StreamCall(Call):
    """A gRPC stream for one chunk, so that an error or a cancellation concerns that chunk alone."""

    def __init__(self, route: Route, replica: Replica, chunk: Chunk, timeout: float) -> None:
        super().__init__(route, replica, chunk, timeout)
        self._outcome: Answers | Failure = Failure(Cause.FAULT, "the stream ended early")
        self._silent = False
        self._received = 0
        self._over = threading.Event()
        self._rpc = self._open()
        replica.count_call(+1)
        self._reader = threading.Thread(target=self._run, name="tritonq-stream", daemon=True)
        self._reader.start()

    def outcome(self) -> Answers | Failure:
        return self._outcome

    def check_silence(self) -> None:
        if time.monotonic() - self.heard_at > self._timeout:
            self._silent = True
            self.cancel()

    def _open(self) -> Any:
        # Errors come with no status code. The header triton_grpc_error adds one, and crashes Triton 2.51.
        return self.replica.stream(self._requests(), timeout=self._time_left, metadata=self._headers)

    def _requests(self) -> Iterator[bytes]:
        raise NotImplementedError

    def _take(self, response: Any) -> Answers | None:
        """Returns the call's answers with its last response."""
        raise NotImplementedError

    def _end(self) -> None:
        """Closes our side and reads to the end, since a stream that is dropped counts as canceled."""
        self._over.set()
        try:
            for _ in self._rpc:
                if time.monotonic() - self.heard_at > YOUNG_SECONDS:
                    self.cancel()
        except grpc.RpcError as error:
            error.__traceback__ = None  # As in `failure_of`.

    def _run(self) -> None:
        try:
            self._outcome = self._read()
        finally:
            self._end()
            self._report()

    def _read(self) -> Answers | Failure:
        try:
            for message in self._rpc:
                self.heard_at = time.monotonic()
                if message.error_message:
                    failure = classify(None, message.error_message)
                    break
                if (answers := self._take(message.infer_response)) is not None:
                    return answers
                self._received += 1
            else:
                failure = Failure(Cause.FAULT, "the stream ended before its last response")
        except grpc.RpcError as error:
            failure = no_answer(self._timeout) if self._silent else failure_of(error)
        except wire.Malformed as error:
            failure = Failure(Cause.MALFORMED, str(error))
        return Failure(failure.cause, failure.message, self._received)

    def _request_for(self, row: Segment, parameters: bytes) -> bytes:
        as_is = self.route.spec.max_batch_size or self.chunk.kind is Kind.WHOLE
        tensors = row.tensors if as_is else {name: array[0, ...] for name, array in row.tensors.items()}
        return wire.encode_request(self.route.head + parameters, [tensors])


class DecoupledCall(_StreamCall):
    def _requests(self) -> Iterator[bytes]:
        yield self._request_for(self.chunk.segments[0], _WITH_FINAL_RESPONSE)
        self._over.wait()

    def _take(self, response: Any) -> Answers | None:
        parameters = wire.decode_parameters(response)
        final = parameters.pop("triton_final_response", False)
        outputs = wire.decode_outputs(response)
        if self.route.spec.max_batch_size:
            outputs = {name: a[0, ...] if a.shape[:1] == (1,) else a for name, a in outputs.items()}
        if outputs or parameters or final:
            self.route.inbox.put(Response(self, self._received, outputs, parameters, final))
        return [] if final else None


class SequenceCall(_StreamCall):
    def __init__(self, route: Route, replica: Replica, chunk: Chunk, timeout: float) -> None:
        self._label = _fresh_label(route.spec) if chunk.label is None else chunk.label
        self._steps = list(chunk.single_rows())
        self._answers: Answers = []
        # One step at a time. So none runs after a bad one, and a cancellation has little to wait for.
        self._turn = threading.Semaphore()
        super().__init__(route, replica, chunk, timeout)

    def join(self) -> None:
        self._reader.join(YOUNG_SECONDS)
        self.cancel()
        self._reader.join(2 * _FREE_SLOT_SECONDS)

    def _requests(self) -> Iterator[bytes]:
        for number, step in enumerate(self._steps):
            self._turn.acquire()
            if self._over.is_set():
                return
            yield self._step(step, start=number == 0, end=number == len(self._steps) - 1)
        self._over.wait()

    def _step(self, row: Segment, *, start: bool, end: bool) -> bytes:
        flags = wire.request_parameters(sequence_id=self._label, sequence_start=start, sequence_end=end)
        return self._request_for(row, flags)

    def _take(self, response: Any) -> Answers | None:
        outputs = wire.decode_outputs(response)
        if not self.route.spec.max_batch_size:
            outputs = {name: array[None] for name, array in outputs.items()}
        check_rows(outputs, 1)
        self._answers.append((self._steps[self._received], outputs))
        self._turn.release()
        return self._answers if len(self._answers) == len(self._steps) else None

    def _end(self) -> None:
        self._over.set()
        self._turn.release()
        super()._end()
        if isinstance(self._outcome, Failure):
            # Only END frees a slot at once. Triton refuses it if the sequence is gone already.
            with contextlib.suppress(grpc.RpcError):
                end = self._step(self._steps[0], start=False, end=True)
                self.replica.infer(end, timeout=_FREE_SLOT_SECONDS, metadata=self._headers)


class UnarySequenceCall(SequenceCall):
    """A sequence for a replica that also serves a decoupled model, with a call of its own for each step.

    When Triton 2.51 streams both kinds at once, it can mark an early response as final, and crash.
    """

    def _open(self) -> Any:
        send = partial(self.replica.infer.future, timeout=self._timeout, metadata=self._headers)
        return _Steps(send, self._requests())


class _Steps:
    """Unary calls, one after another, that read and cancel like a stream."""

    def __init__(self, send: Callable[[bytes], Any], requests: Iterator[bytes]) -> None:
        self._send, self._requests = send, requests
        self._call: Any = None
        self._canceled = False

    def __iter__(self) -> Iterator[Any]:
        for request in self._requests:
            if self._canceled:
                return
            self._call = self._send(request)
            try:
                response = service_pb2.ModelInferResponse.FromString(self._call.result())
            except grpc.FutureCancelledError:
                return
            yield service_pb2.ModelStreamInferResponse(infer_response=response)

    def cancel(self) -> None:
        """The first time, it only stops further steps, so that one that is about to land can."""
        if self._canceled and self._call:
            self._call.cancel()
        self._canceled = True


def _fresh_label(spec: ModelSpec) -> Label:
    if spec.label_type == "BYTES":
        # The longest allowed: Triton pads a shorter one, and its Python backend then refuses the tensor.
        return secrets.token_hex(64)
    return 1 + secrets.randbelow(2**31 - 1 if spec.label_type in ("INT32", "UINT32") else 2**63 - 1)
