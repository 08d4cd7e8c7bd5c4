"""Inference requests and responses as bytes, with as few copies of the tensors as gRPC allows."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from tritonq.core.layout import KnownLayouts, Layout, byte_count
from tritonq.core.tensors import DATATYPES, DTYPES, Array, bytes_array, is_plain

_RAW_INPUT_CONTENTS, _RAW_OUTPUT_CONTENTS = b"\x3a", b"\x32"  # The protobuf tags of those fields.
_LENGTH = struct.Struct("<I")
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_known = KnownLayouts()


class Malformed(Exception):
    """A response whose tensors are not what it says they are."""


def request_head(model: str, version: str, outputs: Sequence[str], parameters: Mapping[str, Any]) -> bytes:
    """What all of a task's requests begin with. Protobuf merges messages that are written end to end."""
    request = service_pb2.ModelInferRequest(model_name=model, model_version=version)
    for name in outputs:
        request.outputs.add(name=name)
    for name, value in parameters.items():
        if type(value) is int and value >= 2**63:
            request.parameters[name].uint64_param = value
        else:
            setattr(request.parameters[name], _PARAMETER_FIELDS[type(value)], value)
    return bytes(request.SerializeToString())


def request_parameters(**parameters: Any) -> bytes:
    return request_head("", "", (), parameters)


def encode_request(head: bytes, parts: Sequence[Mapping[str, Array]]) -> bytes:
    """A request whose inputs are these parts, joined along axis 0."""
    contents: list[Any] = [head]
    for name, first in parts[0].items():
        arrays = [part[name] for part in parts]
        shape = (sum(map(len, arrays)), *first.shape[1:]) if len(arrays) > 1 else first.shape
        if is_plain(first.dtype):
            contents += (_input_head(name, first.dtype, shape), *map(np.ascontiguousarray, arrays))
        else:
            raw = b"".join(map(_raw, arrays))
            contents += (_input_head(name, first.dtype, shape, len(raw)), raw)
    return b"".join(contents)


@lru_cache(maxsize=1024)
def _input_head(name: str, dtype: np.dtype[Any], shape: tuple[int, ...], size: int | None = None) -> bytes:
    """An input's description, and the start of the field that holds its bytes."""
    described = service_pb2.ModelInferRequest()
    described.inputs.add(name=name, datatype=DATATYPES[dtype], shape=shape)
    length = _varint(byte_count((name, dtype, shape)) if size is None else size)
    return b"".join([described.SerializeToString(), _RAW_INPUT_CONTENTS, length])


def decode_answer(data: bytes) -> dict[str, Array]:
    """The outputs in a serialized response."""
    if outputs := _known.read(data):
        return outputs
    response = service_pb2.ModelInferResponse.FromString(data)
    outputs = decode_outputs(response)
    if (
        outputs
        and len(outputs) == len(response.outputs)
        and not any(a.dtype.hasobject for a in outputs.values())
    ):
        response.ClearField("raw_output_contents")
        frames = [_RAW_OUTPUT_CONTENTS + _varint(array.nbytes) for array in outputs.values()]
        forms = [(name, array.dtype, array.shape) for name, array in outputs.items()]
        _known.add(Layout(forms, [response.SerializeToString() + frames[0], *frames[1:]]))
    return outputs


def decode_outputs(response: Any) -> dict[str, Array]:
    contents = response.raw_output_contents
    return {
        output.name: _array(output, contents[number] if number < len(contents) else b"")
        for number, output in enumerate(response.outputs)
    }


def decode_parameters(response: Any) -> dict[str, Any]:
    return {
        name: getattr(value, field)
        for name, value in response.parameters.items()
        if (field := value.WhichOneof("parameter_choice"))
    }


def _raw(array: Array) -> bytes:
    """For the types that have no buffer of their own."""
    if array.dtype.hasobject:
        return b"".join([_LENGTH.pack(len(value)) + value for value in array.flat])
    return array.tobytes()


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])


def _array(output: Any, raw: bytes) -> Array:
    shape, dtype = tuple(output.shape), DTYPES[output.datatype]
    count = math.prod(shape)
    if dtype.hasobject:
        if len(values := _split(raw)) == count:
            return bytes_array(values, shape)
    elif len(raw) == count * dtype.itemsize:
        return np.frombuffer(raw, dtype).reshape(shape)
    hint = "" if raw else ": this Triton's Python backend does that under NumPy 2, so give the model numpy<2"
    raise Malformed(
        f"output {output.name!r} is {output.datatype} {list(shape)} but has {len(raw)} bytes{hint}"
    )


def _split(raw: bytes) -> list[bytes]:
    values, at = [], 0
    while at + _LENGTH.size <= len(raw):
        end = at + _LENGTH.size + _LENGTH.unpack_from(raw, at)[0]
        values.append(raw[at + _LENGTH.size : end])
        at = end
    return values if at == len(raw) else []
