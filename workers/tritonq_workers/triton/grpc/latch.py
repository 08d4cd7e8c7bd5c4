"""Tells a call's waiters that it has ended."""

import logging
import threading
from collections.abc import Callable

_log = logging.getLogger(__name__)


class Latch:
    """The base of a call that ends once, and then runs the callbacks that wait for it.

    Unlike a `Future`, it then drops them. They would keep tensors alive in a reference cycle.
    """

    def __init__(self) -> None:
        self._callbacks: list[Callable[[], object]] | None = []
        self._lock = threading.Lock()

    def done(self) -> bool:
        return self._callbacks is None

    def on_done(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(callback)
                return
        callback()

    def _wait(self) -> None:
        if not self.done():
            self.on_done((ended := threading.Event()).set)
            ended.wait()

    def _end(self) -> None:
        with self._lock:
            callbacks, self._callbacks = self._callbacks, None
        for callback in callbacks or ():
            try:
                callback()
            except Exception:  # It would end gRPC's thread, which delivers all the channel's answers.
                _log.exception("a call's callback failed")
