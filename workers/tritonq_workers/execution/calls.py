"""Calls in flight, and those among them that are one request and one answer."""

from __future__ import annotations

import contextlib
import queue
import time
from dataclasses import dataclass
from typing import Any

import grpc

from tritonq.core.tensors import Array
from tritonq_workers.planning.chunks import Chunk, Kind, Segment
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.triton.failures import Cause, Failure
from tritonq_workers.triton.grpc import wire
from tritonq_workers.triton.replica import Headers, Replica, failure_of

Answers = list[tuple[Segment, dict[str, Array]]]
YOUNG_SECONDS = 0.3
"""A call this young is left to finish. Triton before 2.53 can crash when a cancellation meets its answer."""


@dataclass(frozen=True)
class Route:
    """What all the calls of a task have in common."""

    spec: ModelSpec
    head: bytes
    headers: Headers
    inbox: queue.SimpleQueue[Any]


class Call:
    """One chunk on one replica. It puts itself in the inbox when it has ended."""

    def __init__(self, route: Route, replica: Replica, chunk: Chunk, timeout: float) -> None:
        self.route, self.replica, self.chunk = route, replica, chunk
        self.sent_at = self.heard_at = time.monotonic()
        self._timeout = timeout
        self._time_left = max([segment.job.deadline for segment in chunk.segments]) - self.sent_at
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
            return self._by_segment(wire.decode_answer(self._response()))
        except grpc.FutureCancelledError:
            return Failure(Cause.BUSY, "the call was canceled")
        except grpc.RpcError as error:
            failure = failure_of(error)
            return no_answer(self._timeout) if failure.cause is Cause.TIMEOUT else failure
        except wire.Malformed as error:
            return Failure(Cause.MALFORMED, str(error))

    def _by_segment(self, outputs: dict[str, Array]) -> Answers:
        if self.chunk.kind is not Kind.WHOLE:
            check_rows(outputs, self.chunk.size)
        if len(self.chunk.segments) == 1:
            return [(self.chunk.segments[0], outputs)]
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


def check_rows(outputs: dict[str, Array], rows: int) -> None:
    for name, array in outputs.items():
        if array.shape[:1] != (rows,):
            raise wire.Malformed(
                f"output {name!r} has shape {list(array.shape)} for a chunk of {rows} rows, so its rows "
                "cannot be matched to the input's"
            )


def no_answer(timeout: float) -> Failure:
    return Failure(Cause.TIMEOUT, f"Triton gave no answer within {timeout:g} s (request_timeout)")
