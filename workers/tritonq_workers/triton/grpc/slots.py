"""Lays a call's tensors out in shared memory, and makes the messages that describe them."""

from __future__ import annotations

import math
import os
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from tritonclient.grpc import service_pb2

from tritonq.core.tensors import DATATYPES, DTYPES
from tritonq_workers.triton.bursts import joined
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
    """Where in a slot the inputs lie, and the outputs whose size is known.

    Shapes and sizes are those of one request. In a burst, a tensor's batches lie end to end.
    """

    def __init__(
        self,
        inputs: tuple[RawForm, ...],
        asked: tuple[str, ...],
        row_bytes: tuple[tuple[str, int], ...],
        rows: int,
        batches: int,
    ) -> None:
        self.size, self.batches = 0, batches
        if batches > 1:
            inputs = tuple(
                (name, dtype, (shape[0] // batches, *shape[1:]), size // batches)
                for name, dtype, shape, size in inputs
            )
        self.inputs = [(form, self._add(form[-1])) for form in inputs]
        sizes = {name: rows // batches * size for name, size in row_bytes}
        self.asked = asked or tuple(sizes)
        self.outputs = {n: self._add(sizes[n]) for n in self.asked if sizes.get(n, 0) >= _SMALLEST_OUTPUT}
        self.is_worthwhile = self.size >= batches * _SMALLEST_CALL and all(
            place.size for _, place in self.inputs
        )
        self.last_answer: tuple[bytes, list[tuple[_Form, _Place]]] | None = None
        """A message whose outputs were all in the slot. Most are the same, and need no parsing."""

    def _add(self, size: int) -> _Place:
        place = _Place(self.size, size)
        self.size += -(size * self.batches // -_ALIGNMENT) * _ALIGNMENT
        return place


_layout = lru_cache(maxsize=256)(_Layout)


class Slot:
    """One call's part of a region."""

    def __init__(self, region: Region, start: int, layout: _Layout) -> None:
        self._region, self._start, self._layout = region, start, layout

    @classmethod
    def fill(
        cls, region: Region, request: InferRequest, inputs: list[RawInput], *, outputs: bool
    ) -> tuple[Slot, list[bytes]] | None:
        """Returns a filled slot and its requests, or None if the call is too small or finds no room."""
        forms = tuple([form for form, _ in inputs])
        if not ((spec := request.spec) and forms):
            return None
        # Where a request has one row, its first input may be a shape tensor, which has no axis for rows.
        rows = forms[0][2][0] if spec.max_batch_size and not spec.one_row_requests else 1
        layout = _layout(
            forms, tuple(request.outputs), spec.output_row_bytes if outputs else (), rows, request.batches
        )
        if not layout.is_worthwhile or (start := region.take(layout.size)) is None:
            return None
        memory = region.memory
        for (_, place), (_, buffers) in zip(layout.inputs, inputs, strict=True):
            end = start + place.start
            for buffer in buffers:
                begin, end = end, end + (len(buffer) if type(buffer) is bytes else buffer.nbytes)
                memory[begin:end] = buffer
        for place in layout.outputs.values():
            for number in range(1, layout.batches + 1):
                end = start + place.start + number * place.size
                memory[end - len(_UNWRITTEN) : end] = _UNWRITTEN
        head = wire.encode_head(request, with_outputs=not layout.outputs)
        return cls(region, start, layout), [head + each for each in _describe(layout, region.name, start)]

    def read(self, answers: list[bytes]) -> InferResponse | None:
        """Copies the outputs out of the slot. Returns None if one does not fill its place exactly."""
        batches = self._layout.batches
        if (known := self._layout.last_answer) and answers.count(known[0]) == batches:
            outputs = {}
            for (name, dtype, shape), place in known[1]:
                if not (raw := self._copy(place, 0, batches)):
                    return None
                outputs[name] = np.ndarray((batches * shape[0], *shape[1:]), dtype, raw)
            return SharedMemoryResponse(outputs, {})
        responses = [each for number, data in enumerate(answers) if (each := self._parse(data, number))]
        return SharedMemoryResponse(*joined(responses)) if len(responses) == batches else None

    def _parse(self, data: bytes, batch: int) -> InferResponse | None:
        layout = self._layout
        if not layout.outputs:
            return wire.decode_response(data)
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
                contents[number] = self._copy(place, batch, 1)
                if dtype.hasobject or not contents[number] or dtype.itemsize * math.prod(shape) != place.size:
                    return None
                placed.append(((output.name, dtype, shape), place))
        if len(placed) == len(message.outputs) and not message.parameters:
            layout.last_answer = (data, placed)
        return wire.response_of(message, contents)

    def release(self) -> None:
        self._region.release(self._start, self._layout.size)

    def abandon(self) -> None:
        self._region.abandon(self._layout.size)

    def _copy(self, place: _Place, first_batch: int, batches: int) -> bytes:
        """Returns no bytes if Triton has not written to the end of each batch's place."""
        start = self._start + place.start + first_batch * place.size
        raw = self._region.memory[start : start + batches * place.size]
        ends = range(place.size, len(raw) + 1, place.size)
        return b"" if any(raw.endswith(_UNWRITTEN, 0, end) for end in ends) else raw


@lru_cache(maxsize=1024)
def _describe(layout: _Layout, region: str, start: int) -> list[bytes]:
    """Returns the part of each request that points to its tensors in a slot."""
    return [_describe_batch(layout, region, start, batch) for batch in range(layout.batches)]


def _describe_batch(layout: _Layout, region: str, start: int, batch: int) -> bytes:
    def point_to(place: _Place, tensor: Any) -> None:
        tensor.parameters["shared_memory_region"].string_param = region
        tensor.parameters["shared_memory_offset"].int64_param = start + place.start + batch * place.size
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
