"""A background thread that calls one function at a fixed interval."""

import logging
import threading
from collections.abc import Callable

from tritonq.core.errors import QueueFull, StoreUnavailable

_log = logging.getLogger(__name__)


class Loop:
    """Keeps running when `step` raises. An error that repeats is logged only the first time."""

    def __init__(self, name: str, step: Callable[[], object], seconds: float) -> None:
        self._step, self._seconds = step, seconds
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"tritonq-{name}", daemon=True)
        self._problem: type[Exception] | None = None

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(1)

    def step(self) -> None:
        try:
            self._step()
            self._problem = None
        except Exception as error:
            if type(error) is not self._problem:
                expected = isinstance(error, StoreUnavailable | QueueFull)
                _log.warning("%s: %s", self._thread.name, error, exc_info=not expected)
            self._problem = type(error)

    def _run(self) -> None:
        while not self._stopping.wait(self._seconds):
            self.step()
