"""Every use of gRPC's undocumented parts.

`tests/integration/test_grpc_internals.py` checks them. Run it before raising grpcio's version cap.
"""

import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Generic, TypeVar

import grpc
from grpc._cython import cygrpc

from tritonq_workers.triton.failures import CANCELED, CONNECTION_CLOSED, Cause, Failure, TritonError, classify
from tritonq_workers.triton.grpc.latch import Latch
from tritonq_workers.triton.transport import Headers

T = TypeVar("T")
_STATUS_NAMES = {status.value[0]: status.name for status in grpc.StatusCode}
_NO_FLAGS = 0
_NO_ANSWER = Failure(Cause.FAULT, "the call ended with no answer")


def is_intercepted(method: grpc.UnaryUnaryMultiCallable) -> bool:
    """Tracing tools wrap a channel's methods in interceptors, which `LowLevelCalls` cannot go through."""
    return not hasattr(method, "_managed_call")


def says_channel_closed(error: ValueError) -> bool:
    return "closed" in str(error)


class LowLevelCalls(Latch, Generic[T]):
    """Makes a unary call for each request, and ends when all have. It fails if any does.

    It goes without gRPC's futures, which take about a tenth of the worker's CPU on a fast model.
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
        self._channel_closed = False
        deadline = time.time() + timeout
        try:
            self._calls = [_Call(method, each, deadline, headers, self._count_end) for each in requests]
        except ValueError as error:
            if not says_channel_closed(error):
                raise
            self._calls, self._channel_closed = [], True  # Closing it has canceled the earlier calls.
            self._end()

    def result(self) -> T:
        self._wait()
        if self._channel_closed:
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
        """gRPC's thread runs this when a call ends. True tells it that no more events follow."""
        if not next(self._calls_left):
            self._end()
        return True


class _Call:
    def __init__(
        self, method: Any, request: bytes, deadline: float, headers: Headers, on_end: Callable[[object], bool]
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
        self._call = method._managed_call(  # noqa: SLF001
            flags=cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS,
            method=method._method,  # noqa: SLF001
            host=None,
            deadline=deadline,
            metadata=headers,
            credentials=None,
            operations=[operations],
            event_handler=on_end,
            context=None,
            _registered_call_handle=None,
        )

    def failure(self) -> Failure | None:
        if code := self._status.code():
            status, details = _STATUS_NAMES.get(code, "UNKNOWN"), self._status.details()
            if (status, details) == ("CANCELLED", CANCELED.message):  # By `cancel`, and not by the server.
                return CANCELED
            return classify(status, details)
        return _NO_ANSWER if self._message.message() is None else None

    def answer(self) -> bytes:
        answer: bytes = self._message.message()
        return answer

    def cancel(self) -> None:
        self._call.cancel(cygrpc.StatusCode.cancelled, CANCELED.message)
