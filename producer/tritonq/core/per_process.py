"""State that a forked child must not share with its parent."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Makes one value in each process that asks.

    It goes by the process id, since servers that fork from C, such as uWSGI, skip Python's fork hooks.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def get(self) -> T:
        pid = os.getpid()
        value = self._values.get(pid)
        return self._values.setdefault(pid, self._make()) if value is None else value

    def take(self) -> T | None:
        """Forgets this process's value and returns it, if there is one."""
        return self._values.pop(os.getpid(), None)
