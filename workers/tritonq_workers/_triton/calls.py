"""Calls in flight. Each reports to its task's inbox, from one of gRPC's threads or its own."""

from __future__ import annotations

import contextlib
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from tritonq._format import Label
from tritonq._tensors import Array
from tritonq_workers._plan.chunks import Chunk, Kind, Segment
from tritonq_workers._plan.spec import ModelSpec
from tritonq_workers._triton import wire
from tritonq_workers._triton.failures import Cause, Failure, classify
from tritonq_workers._triton.replica import Headers, Replica, failure_of

Answers = list[tuple[Segment, dict[str, Array]]]
YOUNG_SECONDS = 0.3
"""A call this young is left to finish. Triton before 2.53 can crash when a cancellation meets its answer."""
_STEPS_AHEAD = 4
_FREE_SLOT_SECONDS = 2.0
_WITH_FINAL_RESPONSE = wire.request_parameters(triton_enable_empty_final_response=True)


@dataclass(frozen=True)
class Route:
    """What all the calls of a task have in common."""

    spec: ModelSpec
    head: bytes
    headers: Headers
    inbox: queue.SimpleQueue[Any]


@dataclass(frozen=True)
class Response:
    """One of a decoupled model's responses. The call itself is reported when it ends."""

    call: Call
    index: int
    outputs: dict[str, Array]
    parameters: dict[str, Any]
    final: bool


class Call:
    """One chunk on one replica. It puts itself in the inbox when it has ended."""

    def __init__(self, route: Route, replica: Replica, chunk: Chunk, timeout: float) -> None:
        self.route, self.replica, self.chunk = route, replica, chunk
        self.sent_at = self.heard_at = time.monotonic()
        self._timeout = timeout
        self._time_left = max(segment.job.deadline for segment in chunk.segments) - self.sent_at
        self._time_left += YOUNG_SECONDS
        self._headers = replica.headers() + route.headers
        self._rpc: Any = None

    def outcome(self) -> Answers | Failure:
        raise NotImplementedError

    def cancel(self) -> None:
        self._rpc.cancel()

    def check_silence(self) -> None:
        """Only a stream needs this: its gRPC deadline is the job's, and the timeout is for each response."""

    def join(self) -> None:
        """Waits until a canceled call has let go of what it holds in Triton."""

    def _report(self, *_: object) -> None:
        self.heard_at = time.monotonic()
        self.replica.count_call(-1)
        self.route.inbox.put(self)


class UnaryCall(Call):
    def __init__(self, route: Route, replica: Replica, chunk: Chunk, timeout: float) -> None:
        super().__init__(route, replica, chunk, timeout)
        request = wire.encode_request(route.head, [segment.tensors for segment in chunk.segments])
        self._send(request, timeout=min(timeout, self._time_left), metadata=self._headers)

    def _send(self, request: bytes, **options: Any) -> None:
        self._rpc = self.replica.infer.future(request, **options)
        self.replica.count_call(+1)
        self._rpc.add_done_callback(self._report)

    def _response(self) -> Any:
        return self._rpc.result()

    def outcome(self) -> Answers | Failure:
        try:
            outputs = wire.decode_outputs(service_pb2.ModelInferResponse.FromString(self._response()))
            return self._by_segment(outputs)
        except grpc.FutureCancelledError:
            return Failure(Cause.BUSY, "the call was canceled")
        except grpc.RpcError as error:
            failure = failure_of(error)
            return _no_answer(self._timeout) if failure.cause is Cause.TIMEOUT else failure
        except wire.Malformed as error:
            return Failure(Cause.MALFORMED, str(error))

    def _by_segment(self, outputs: dict[str, Array]) -> Answers:
        if self.chunk.kind is Kind.WHOLE:
            return [(self.chunk.segments[0], outputs)]
        _check_rows(outputs, self.chunk.size)
        answers, start = [], 0
        for segment in self.chunk.segments:
            stop = start + segment.size
            answers.append((segment, {name: array[start:stop] for name, array in outputs.items()}))
            start = stop
        return answers


class LoneCall(UnaryCall):
    """A task's only call. The task waits for it on its own thread, which spares two thread switches."""

    def wait(self) -> None:
        with contextlib.suppress(grpc.RpcError):
            self._responses += self._rpc
        self._report()

    def _send(self, request: bytes, **options: Any) -> None:
        self._responses: list[bytes] = []
        self._rpc = self.replica.infer_here(request, **options)
        self.replica.count_call(+1)

    def _response(self) -> Any:
        if not self._responses:
            raise self._rpc
        return self._responses[0]


class _StreamCall(Call):
    """A gRPC stream for one chunk, so that an error or a cancellation concerns that chunk alone."""

    def __init__(self, route: Route, replica: Replica, chunk: Chunk, timeout: float) -> None:
        super().__init__(route, replica, chunk, timeout)
        self._outcome: Answers | Failure = Failure(Cause.FAULT, "the stream ended early")
        self._silent = False
        self._received = 0
        self._over = threading.Event()
        # Errors come with no status code. The header triton_grpc_error adds one, and crashes Triton 2.51.
        self._rpc = replica.stream(self._requests(), timeout=self._time_left, metadata=self._headers)
        replica.count_call(+1)
        self._reader = threading.Thread(target=self._run, name="tritonq-stream", daemon=True)
        self._reader.start()

    def outcome(self) -> Answers | Failure:
        return self._outcome

    def check_silence(self) -> None:
        if time.monotonic() - self.heard_at > self._timeout:
            self._silent = True
            self.cancel()

    def _requests(self) -> Iterator[bytes]:
        raise NotImplementedError

    def _take(self, response: Any) -> Answers | None:
        """Returns the call's answers with its last response."""
        raise NotImplementedError

    def _end(self) -> None:
        """Closes our side and reads to the end, since a stream that is dropped counts as canceled."""
        self._over.set()
        with contextlib.suppress(grpc.RpcError):
            for _ in self._rpc:
                if time.monotonic() - self.heard_at > YOUNG_SECONDS:
                    self.cancel()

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
            failure = _no_answer(self._timeout) if self._silent else failure_of(error)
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
        self._ahead = threading.Semaphore(_STEPS_AHEAD)
        super().__init__(route, replica, chunk, timeout)

    def join(self) -> None:
        self._reader.join(2 * _FREE_SLOT_SECONDS)

    def _requests(self) -> Iterator[bytes]:
        for number, step in enumerate(self._steps):
            self._ahead.acquire()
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
        _check_rows(outputs, 1)
        self._answers.append((self._steps[self._received], outputs))
        self._ahead.release()
        return self._answers if len(self._answers) == len(self._steps) else None

    def _end(self) -> None:
        self._over.set()
        self._ahead.release()
        super()._end()
        if isinstance(self._outcome, Failure):
            # Only END frees a slot at once. Triton refuses it if the sequence is gone already.
            with contextlib.suppress(grpc.RpcError):
                end = self._step(self._steps[0], start=False, end=True)
                self.replica.infer(end, timeout=_FREE_SLOT_SECONDS, metadata=self._headers)


def start_call(route: Route, replica: Replica, chunk: Chunk, timeout: float, *, lone: bool) -> Call:
    if chunk.kind is Kind.SEQUENCE:
        return SequenceCall(route, replica, chunk, timeout)
    return (DecoupledCall if route.spec.decoupled else LoneCall if lone else UnaryCall)(
        route, replica, chunk, timeout
    )


def _fresh_label(spec: ModelSpec) -> Label:
    if spec.label_type == "BYTES":
        # The longest allowed: Triton pads a shorter one, and its Python backend then refuses the tensor.
        return secrets.token_hex(64)
    return 1 + secrets.randbelow(2**31 - 1 if spec.label_type in ("INT32", "UINT32") else 2**63 - 1)


def _check_rows(outputs: dict[str, Array], rows: int) -> None:
    for name, array in outputs.items():
        if array.shape[:1] != (rows,):
            raise wire.Malformed(
                f"output {name!r} has shape {list(array.shape)} for a chunk of {rows} rows, so its rows "
                "cannot be matched to the input's"
            )


def _no_answer(timeout: float) -> Failure:
    return Failure(Cause.TIMEOUT, f"Triton gave no answer within {timeout:g} s (request_timeout)")
