"""Lays a call's tensors out in shared memory, and makes the messages that describe them."""

from __future__ import annotations

import math
import os
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from tritonclient.grpc import service_pb2

from tritonq.core.tensors import DATATYPES, DTYPES
from tritonq_workers.triton.grpc import wire
from tritonq_workers.triton.inputs import RawForm, RawInput
from tritonq_workers.triton.region import Region
from tritonq_workers.triton.transport import InferRequest, InferResponse, SharedMemoryResponse

_SMALLEST_CALL, _SMALLEST_OUTPUT, _ALIGNMENT = 32 * 1024, 1024, 256
_UNWRITTEN = os.urandom(16)
"""Ends each output's place. Triton reports no byte count, and some models write less than their shape."""
_Form = tuple[str, np.dtype[Any], tuple[int, ...]]


class _Place(NamedTuple):
    start: int
    size: int


class _Layout:
    """Where in a slot the inputs lie, and the outputs whose size is known."""

    def __init__(
        self,
        inputs: tuple[RawForm, ...],
        asked: tuple[str, ...],
        row_bytes: tuple[tuple[str, int], ...],
        rows: int,
    ) -> None:
        self.size = 0
        self.inputs = [(form, self._add(form[-1])) for form in inputs]
        sizes = {name: rows * size for name, size in row_bytes}
        self.asked = asked or tuple(sizes)
        self.outputs = {n: self._add(sizes[n]) for n in self.asked if sizes.get(n, 0) >= _SMALLEST_OUTPUT}
        self.is_worthwhile = self.size >= _SMALLEST_CALL and all(place.size for _, place in self.inputs)
        self.last_answer: tuple[bytes, list[tuple[_Form, _Place]]] | None = None
        """A message whose outputs were all in the slot. Most are the same, and need no parsing."""

    def _add(self, size: int) -> _Place:
        place = _Place(self.size, size)
        self.size += -(size // -_ALIGNMENT) * _ALIGNMENT
        return place


_layout = lru_cache(maxsize=256)(_Layout)


class Slot:
    """One call's part of a region."""

    def __init__(self, region: Region, start: int, layout: _Layout) -> None:
        self._region, self._start, self._layout = region, start, layout

    @classmethod
    def fill(
        cls, region: Region, request: InferRequest, inputs: list[RawInput], *, outputs: bool
    ) -> tuple[Slot, bytes] | None:
        """Returns a filled slot and its message, or None if the call is too small or finds no room."""
        forms = tuple([form for form, _ in inputs])
        if not ((spec := request.spec) and forms):
            return None
        # Where a request has one row, its first input may be a shape tensor, which has no axis for rows.
        rows = forms[0][2][0] if spec.max_batch_size and not spec.one_row_requests else 1
        layout = _layout(forms, tuple(request.outputs), spec.output_row_bytes if outputs else (), rows)
        if not layout.is_worthwhile or (start := region.take(layout.size)) is None:
            return None
        memory = region.memory
        for (_, place), (_, buffers) in zip(layout.inputs, inputs, strict=True):
            end = start + place.start
            for buffer in buffers:
                begin, end = end, end + (len(buffer) if type(buffer) is bytes else buffer.nbytes)
                memory[begin:end] = buffer
        for place in layout.outputs.values():
            end = start + place.start + place.size
            memory[end - len(_UNWRITTEN) : end] = _UNWRITTEN
        head = wire.encode_head(request, with_outputs=not layout.outputs)
        return cls(region, start, layout), head + _describe(layout, region.name, start)

    def read(self, data: bytes) -> InferResponse | None:
        """Copies the outputs out of the slot. Returns None if one does not fill its place exactly."""
        layout = self._layout
        if not layout.outputs:
            return SharedMemoryResponse(*wire.decode_response(data))
        if (known := layout.last_answer) and known[0] == data:
            outputs = {}
            for (name, dtype, shape), place in known[1]:
                if not (raw := self._copy(place)):
                    return None
                outputs[name] = np.ndarray(shape, dtype, raw)
            return SharedMemoryResponse(outputs, {})
        message, placed = service_pb2.ModelInferResponse.FromString(data), []
        contents = list(message.raw_output_contents)
        contents += [b""] * (len(message.outputs) - len(contents))
        for number, output in enumerate(message.outputs):
            if output.name in layout.outputs:
                place, dtype, shape = (
                    layout.outputs[output.name],
                    DTYPES[output.datatype],
                    tuple(output.shape),
                )
                contents[number] = self._copy(place)
                if dtype.hasobject or not contents[number] or dtype.itemsize * math.prod(shape) != place.size:
                    return None
                placed.append(((output.name, dtype, shape), place))
        if len(placed) == len(message.outputs) and not message.parameters:
            layout.last_answer = (data, placed)
        return SharedMemoryResponse(*wire.response_of(message, contents))

    def release(self) -> None:
        self._region.release(self._start, self._layout.size)

    def abandon(self) -> None:
        self._region.abandon(self._layout.size)

    def _copy(self, place: _Place) -> bytes:
        """Returns no bytes if Triton has not written to the end of the place."""
        start = self._start + place.start
        raw = self._region.memory[start : start + place.size]
        return b"" if raw.endswith(_UNWRITTEN) else raw


@lru_cache(maxsize=1024)
def _describe(layout: _Layout, region: str, start: int) -> bytes:
    """Returns the part of a request that points to the tensors in a slot."""

    def point_to(place: _Place, tensor: Any) -> None:
        tensor.parameters["shared_memory_region"].string_param = region
        tensor.parameters["shared_memory_offset"].int64_param = start + place.start
        tensor.parameters["shared_memory_byte_size"].int64_param = place.size

    message = service_pb2.ModelInferRequest()
    for (name, dtype, shape, _), place in layout.inputs:
        point_to(place, message.inputs.add(name=name, datatype=DATATYPES[dtype], shape=shape))
    # A request that names one output gets only those that it names, so it has to name all.
    for name in layout.asked if layout.outputs else ():
        output = message.outputs.add(name=name)
        if name in layout.outputs:
            point_to(layout.outputs[name], output)
    return bytes(message.SerializeToString())
