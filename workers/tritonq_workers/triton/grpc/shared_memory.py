"""An inference call whose tensors lie in a slot of shared memory."""

from collections.abc import Callable
from typing import Any

from tritonq_workers.triton.failures import Failure, TritonError
from tritonq_workers.triton.grpc.latch import Latch
from tritonq_workers.triton.grpc.slots import Slot
from tritonq_workers.triton.transport import InferResponse, Pending


class SharedMemoryCall(Latch):
    """Is sent again as a plain call if the shared memory is at fault, so that its caller never sees that."""

    def __init__(
        self,
        pending: Pending[list[bytes]],
        slot: Slot,
        send_plain: Callable[[Failure | None], Pending[InferResponse]],
    ) -> None:
        """`send_plain` gets Triton's refusal, or None if an output was not of its declared size."""
        super().__init__()
        self._slot, self._send_plain = slot, send_plain
        self._pending: Pending[Any] = pending
        self._canceled = False
        self._outcome: InferResponse | Failure | Exception | None = None
        pending.on_done(lambda: self._settle(self._read_slot))

    def result(self) -> InferResponse:
        self._wait()
        if isinstance(outcome := self._outcome, InferResponse):
            return outcome
        assert outcome is not None
        raise TritonError(outcome) if isinstance(outcome, Failure) else outcome

    def cancel(self) -> None:
        self._canceled = True
        self._pending.cancel()

    def _settle(self, read: Callable[[], InferResponse | None]) -> None:
        try:
            outcome: InferResponse | Failure | Exception | None = read()
        except TritonError as error:
            outcome = error.failure
        except Exception as error:  # On gRPC's thread it would be lost, and the task would wait for ever.
            outcome = error
        if outcome is not None:
            self._outcome = outcome
            self._end()

    def _read_slot(self) -> InferResponse | None:
        """Returns None if a plain call has taken over."""
        try:
            answers = self._pending.result()
        except TritonError as error:
            self._slot.abandon()
            if not error.failure.concerns_shared_memory:
                raise
            self._send_again(None if error.failure.is_output_too_large else error.failure)
            return None
        try:
            response = self._slot.read(answers)
        finally:
            self._slot.release()
        if response is None:
            self._send_again(None)
        return response

    def _send_again(self, refusal: Failure | None) -> None:
        self._pending = plain = self._send_plain(refusal)
        plain.on_done(lambda: self._settle(plain.result))
        if self._canceled:
            plain.cancel()
