"""A chunk on its way through Triton, and the usual kind of call: one request with one answer."""

import queue
from typing import Any, NamedTuple

from tritonq.core.tensors import Array
from tritonq_workers.planning.chunks import Chunk, ChunkKind, Clock, Segment
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.triton.failures import Cause, Failure, TritonError
from tritonq_workers.triton.pool import ReplicaPool
from tritonq_workers.triton.replica import Replica
from tritonq_workers.triton.transport import CANCEL_GRACE_SECONDS, InferRequest

Answers = list[tuple[Segment, dict[str, Array]]]


class CallContext(NamedTuple):
    """What all the calls of a task have in common."""

    spec: ModelSpec
    pool: ReplicaPool
    request: InferRequest
    """A request with everything but its inputs."""
    inbox: queue.SimpleQueue[Any]
    clock: Clock


class Call:
    """One chunk on one replica. When the call ends, it puts itself in the task's inbox."""

    def __init__(self, context: CallContext, replica: Replica, chunk: Chunk, timeout: float) -> None:
        self.context, self.replica, self.chunk = context, replica, chunk
        self.sent_at = self.heard_at = context.clock()
        self._timeout = timeout
        last_deadline = max([segment.job.deadline for segment in chunk.segments])
        self._time_left = last_deadline - self.sent_at + CANCEL_GRACE_SECONDS

    def outcome(self) -> Answers | Failure:
        raise NotImplementedError

    def cancel(self) -> None:
        raise NotImplementedError

    def check_timeout(self) -> None:
        """Cancels a stream whose next response is overdue. Other calls time out by themselves."""

    def join(self) -> None:
        """Waits until a canceled call has freed what it holds in Triton."""

    def _timed_out(self) -> Failure:
        return Failure(Cause.TIMEOUT, f"Triton gave no answer within {self._timeout:g} s (request_timeout)")

    def _report_end(self) -> None:
        self.heard_at = self.context.clock()
        self.replica.count_call(-1)
        self.context.inbox.put(self)


class UnaryCall(Call):
    def __init__(self, context: CallContext, replica: Replica, chunk: Chunk, timeout: float) -> None:
        super().__init__(context, replica, chunk, timeout)
        request = context.request._replace(inputs=[segment.tensors for segment in chunk.segments])
        self._pending = replica.transport.infer(request, min(timeout, self._time_left))
        replica.count_call(+1)
        self._pending.on_done(self._report_end)

    def cancel(self) -> None:
        self._pending.cancel()

    def outcome(self) -> Answers | Failure:
        try:
            outputs = self._pending.result().outputs
            if self.chunk.kind is not ChunkKind.WHOLE:
                check_rows(outputs, self.chunk.size)
        except TritonError as error:
            return self._timed_out() if error.failure.cause is Cause.TIMEOUT else error.failure
        if len(self.chunk.segments) == 1:
            return [(self.chunk.segments[0], outputs)]
        answers, start = [], 0
        for segment in self.chunk.segments:
            stop = start + segment.size
            answers.append((segment, {name: array[start:stop] for name, array in outputs.items()}))
            start = stop
        return answers


def check_rows(outputs: dict[str, Array], rows: int) -> None:
    for name, array in outputs.items():
        if array.shape[:1] != (rows,):
            message = (
                f"output {name!r} has shape {list(array.shape)} for a chunk of {rows} rows, so its rows "
                "cannot be matched to the input's"
            )
            raise TritonError(Failure(Cause.MALFORMED, message))
