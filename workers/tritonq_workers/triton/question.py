"""A management call that several threads may wait for, and whose answer counts however late it comes."""

import threading
import time
from collections.abc import Callable
from typing import Any

from tritonq_workers.triton.failures import Failure, TritonError
from tritonq_workers.triton.transport import Pending

PROMPT_SECONDS = 0.5
"""How long a caller waits if it can go on with an earlier answer."""
ASK_SECONDS = 3.0
"""How long a caller waits if it cannot."""


class Question:
    def __init__(self, pending: Pending[Any], record: Callable[[Any], None] = lambda _: None) -> None:
        """`record` gets the answer or the `Failure`, on the transport's thread, so it must not block."""
        self.asked_at = time.monotonic()
        self.seconds = 0.0
        """How long the answer took."""
        self.failure: Failure | None = None
        self._ended = threading.Event()
        pending.on_done(lambda: self._end(pending, record))

    @property
    def is_late(self) -> bool:
        return not self._ended.is_set() and time.monotonic() - self.asked_at > PROMPT_SECONDS

    @property
    def is_lost(self) -> bool:
        """Whether it ended without reaching Triton, or without Triton's answer reaching us."""
        return self.failure is not None and not self.failure.is_answer

    def wait(self, seconds: float) -> bool:
        """Returns whether the call has ended. The seconds count from when it was sent."""
        return self._ended.is_set() or self._ended.wait(max(0, self.asked_at + seconds - time.monotonic()))

    def answered(self, seconds: float) -> bool:
        """Waits like `wait`, and returns whether Triton has answered. A refusal is an answer."""
        return self.wait(seconds) and not self.is_lost

    def _end(self, pending: Pending[Any], record: Callable[[Any], None]) -> None:
        self.seconds = time.monotonic() - self.asked_at
        try:
            answer = pending.result()
        except TritonError as error:
            answer = self.failure = error.failure
        if not self.is_lost:
            record(answer)
        self._ended.set()
