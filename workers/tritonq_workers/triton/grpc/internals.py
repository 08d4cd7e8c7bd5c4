"""Every use of gRPC's undocumented parts.

`tests/integration/test_grpc_internals.py` checks them. Run it before raising grpcio's version cap.
"""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Generic, TypeVar

import grpc
from grpc._cython import cygrpc

from tritonq_workers.triton.failures import (
    CANCELED,
    CONNECTION_CLOSED,
    STREAM_ENDED,
    Cause,
    Failure,
    TritonError,
    classify,
)
from tritonq_workers.triton.grpc import wire
from tritonq_workers.triton.grpc.latch import Latch
from tritonq_workers.triton.transport import Headers, InferRequest, InferResponse

T = TypeVar("T")
_Handler = Callable[[object], bool]
"""gRPC's thread calls it with each event of a call. It returns whether that was the call's last."""
_STATUS_NAMES = {status.value[0]: status.name for status in grpc.StatusCode}
_NO_FLAGS = 0
_NO_ANSWER = Failure(Cause.FAULT, "the call ended with no answer")


def is_intercepted(method: object) -> bool:
    """Tracing tools wrap a channel's methods in interceptors, which the classes here cannot go through."""
    return not hasattr(method, "_managed_call")


def says_channel_closed(error: BaseException | None) -> bool:
    return isinstance(error, ValueError) and "closed" in str(error)


class LowLevelCalls(Latch, Generic[T]):
    """Makes a unary call for each request, and ends when all have. It fails if any does.

    It bypasses gRPC's futures, which would take about a tenth of the worker's CPU on a fast model.
    """

    def __init__(
        self,
        method: grpc.UnaryUnaryMultiCallable,
        requests: Sequence[bytes],
        timeout: float,
        headers: Headers,
        decode: Callable[[list[bytes]], T],
    ) -> None:
        """`decode` gets the answers in the order of their requests."""
        super().__init__()
        self._decode, self._calls_left = decode, count(len(requests) - 1, -1)
        deadline = time.time() + timeout
        try:
            self._calls = [_Call(method, each, deadline, headers, self._count_end) for each in requests]
        except ValueError as error:
            if not says_channel_closed(error):
                raise
            self._calls = []  # Closing the channel has canceled those that had started.
            self._end()

    def result(self) -> T:
        self._wait()
        if not self._calls:
            raise TritonError(CONNECTION_CLOSED)
        for call in self._calls:
            if failure := call.failure():
                raise TritonError(failure)
        return self._decode([call.answer() for call in self._calls])

    def cancel(self) -> None:
        """The calls end a moment later, when gRPC's thread reports it."""
        for call in self._calls:
            call.cancel()

    def _count_end(self, _event: object) -> bool:
        if not next(self._calls_left):
            self._end()
        return True


class _Call:
    def __init__(
        self, method: Any, request: bytes, deadline: float, headers: Headers, on_end: _Handler
    ) -> None:
        self._message = cygrpc.ReceiveMessageOperation(_NO_FLAGS)
        self._status = cygrpc.ReceiveStatusOnClientOperation(_NO_FLAGS)
        operations = (
            cygrpc.SendInitialMetadataOperation(headers, _NO_FLAGS),
            cygrpc.SendMessageOperation(request, _NO_FLAGS),
            cygrpc.SendCloseFromClientOperation(_NO_FLAGS),
            cygrpc.ReceiveInitialMetadataOperation(_NO_FLAGS),
            self._message,
            self._status,
        )
        self._call = _start(method, deadline, headers, [operations], on_end)

    def failure(self) -> Failure | None:
        return _failure(self._status) or (_NO_ANSWER if self._message.message() is None else None)

    def answer(self) -> bytes:
        answer: bytes = self._message.message()
        return answer

    def cancel(self) -> None:
        self._call.cancel(cygrpc.StatusCode.cancelled, CANCELED.message)


class LowLevelStream:
    """A stream that one thread sends on and receives from, and that any thread may cancel.

    It needs no extra thread and never polls. A stream from gRPC's public interface does both.
    """

    def __init__(self, method: grpc.StreamStreamMultiCallable, timeout: float, headers: Headers) -> None:
        """Raises `ValueError` if the channel is closed."""
        self._status = cygrpc.ReceiveStatusOnClientOperation(_NO_FLAGS)
        batches = [
            (cygrpc.SendInitialMetadataOperation(headers, _NO_FLAGS), self._status),
            (cygrpc.ReceiveInitialMetadataOperation(_NO_FLAGS),),
        ]
        self._events_due, self._lock, self._ended = len(batches), threading.Lock(), threading.Event()
        self._completed: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._call = _start(method, time.time() + timeout, headers, batches, self._count_event)

    def send(self, request: InferRequest) -> None:
        """Waits until gRPC has taken the request. If the stream has failed, the next `receive` says why."""
        self._operate(cygrpc.SendMessageOperation(wire.encode_request(request), _NO_FLAGS))

    def receive(self) -> InferResponse:
        if (data := self._next_message()) is None:
            raise TritonError(_failure(self._status) or STREAM_ENDED)
        return wire.decode_stream_response(data)

    def cancel(self) -> None:
        self._call.cancel(cygrpc.StatusCode.cancelled, CANCELED.message)

    def close(self) -> None:
        """Reads to the end, because Triton treats a stream that is dropped as canceled."""
        self._operate(cygrpc.SendCloseFromClientOperation(_NO_FLAGS))
        while self._next_message() is not None:
            pass

    def _next_message(self) -> bytes | None:
        """Returns None once the stream has ended and has its status."""
        self._operate(operation := cygrpc.ReceiveMessageOperation(_NO_FLAGS))
        data: bytes | None = operation.message()
        if data is None:
            self._ended.wait()
        return data

    def _operate(self, operation: object) -> None:
        """Starts an operation and waits for it, unless the stream has ended."""
        with self._lock:  # If its event came before this count, gRPC's thread could end too early.
            if not self._call.operate((operation,), self._complete):
                return
            self._events_due += 1
        self._completed.get()

    def _complete(self, event: object) -> bool:
        self._completed.put(None)
        return self._count_event(event)

    def _count_event(self, _event: object) -> bool:
        with self._lock:
            self._events_due -= 1
            if is_last := not self._events_due:
                self._ended.set()
        return is_last


def _start(
    method: Any, deadline: float, headers: Headers, batches: Sequence[Sequence[object]], on_event: _Handler
) -> Any:
    """Starts a call. Each batch of operations gives one event."""
    return method._managed_call(  # noqa: SLF001
        flags=cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS,
        method=method._method,  # noqa: SLF001
        host=None,
        deadline=deadline,
        metadata=headers,
        credentials=None,
        operations=batches,
        event_handler=on_event,
        context=None,
        _registered_call_handle=None,
    )


def _failure(received: Any) -> Failure | None:
    if not (code := received.code()):
        return None
    status, details = _STATUS_NAMES.get(code, "UNKNOWN"), received.details()
    is_own_cancel = status == "CANCELLED" and CANCELED.message in details  # gRPC may add words to it.
    return CANCELED if is_own_cancel else classify(status, details)
