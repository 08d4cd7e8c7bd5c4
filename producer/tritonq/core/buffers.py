"""Lets a large value be written to a socket or a file without joining its parts first."""

from collections.abc import Iterable
from typing import Any


class BufferList:
    """One value in several buffers, such as arrays and the bytes between them. Its length is in bytes."""

    def __init__(self, buffers: Iterable[Any]) -> None:
        self.views = [view.cast("B") for buffer in buffers if (view := memoryview(buffer)).nbytes]
        self._size = sum(map(len, self.views))

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return b"".join(self.views)
