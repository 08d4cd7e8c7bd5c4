"""Messages of numeric tensors, written and read with no serializer and no copy of the numbers.

The blocks of a job, the small jobs of a model and Triton's answers to them mostly have the same names,
types and shapes. Their messages then differ only in the numbers, so the bytes between those are made once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tritonq.core.tensors import Array

Form = tuple[str, np.dtype[Any], tuple[int, ...]]
"""A tensor's name, type and shape."""
_MOST_LAYOUTS = 256


def byte_count(form: Form) -> int:
    return form[1].itemsize * math.prod(form[2])


class Layout:
    """A message in which each tensor's numbers follow a fixed frame."""

    def __init__(self, forms: Sequence[Form], frames: Sequence[bytes]) -> None:
        self.size = 0
        self._places: list[tuple[bytes, int, Form]] = []
        for form, frame in zip(forms, frames, strict=True):
            self._places.append((frame, self.size, form))
            self.size += len(frame) + byte_count(form)

    def renamed(self, names: Mapping[str, str]) -> Layout:
        """Reads the same messages, and calls their tensors otherwise."""
        forms = [(names[name], dtype, shape) for _, _, (name, dtype, shape) in self._places]
        return Layout(forms, [frame for frame, _, _ in self._places])

    def write(self, parts: Sequence[Mapping[str, Any]]) -> list[Any]:
        """The buffers that make the message, with each tensor's parts joined along axis 0."""
        buffers: list[Any] = []
        for frame, _, (name, _, _) in self._places:
            buffers.append(frame)
            for part in parts:
                buffers.append(np.ascontiguousarray(part[name]))
        return buffers

    def read(self, data: bytes) -> dict[str, Array] | None:
        """Views of a message of this size, or None if it is laid out otherwise."""
        tensors: dict[str, Array] = {}
        for frame, at, (name, dtype, shape) in self._places:
            if not data.startswith(frame, at):
                return None
            tensors[name] = np.ndarray(shape, dtype, data, at + len(frame))
        return tensors


class KnownLayouts:
    """Those of recent messages, one for each size."""

    def __init__(self) -> None:
        self._by_size: dict[int, Layout] = {}

    def read(self, data: bytes) -> dict[str, Array] | None:
        layout = self._by_size.get(len(data))
        return layout.read(data) if layout else None

    def add(self, layout: Layout) -> None:
        if len(self._by_size) >= _MOST_LAYOUTS:
            self._by_size = {}
        self._by_size[layout.size] = layout
