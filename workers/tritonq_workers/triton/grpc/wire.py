"""Inference requests and responses as protobuf messages."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from tritonq.core.tensors import DATATYPES, Array
from tritonq_workers.triton.bursts import joined
from tritonq_workers.triton.failures import TritonError, classify
from tritonq_workers.triton.inputs import RawInput, raw_inputs
from tritonq_workers.triton.outputs import output_array
from tritonq_workers.triton.transport import InferRequest, InferResponse

_RAW_INPUT_CONTENTS, _RAW_OUTPUT_CONTENTS = b"\x3a", b"\x32"  # The protobuf tags of those fields.
_MOST_LAYOUTS = 256
_layouts_by_size: dict[int, list[tuple[bytes, int, str, np.dtype[Any], tuple[int, ...]]]] = {}
"""For each output: the bytes before its numbers, their offset, and its name, type and shape."""
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def encode_request(request: InferRequest, inputs: list[RawInput] | None = None) -> bytes:
    """Protobuf merges messages that are written end to end, so tensors are appended with a single copy."""
    parts: list[Any] = [encode_head(request)]
    for form, buffers in inputs or raw_inputs(request):
        parts += [_input_head(*form), *buffers]
    return b"".join(parts)


def encode_head(request: InferRequest, *, with_outputs: bool = True) -> bytes:
    """Encodes all of a request but its inputs."""
    parameters: list[Any] = [(name, type(value), value) for name, value in request.parameters.items()]
    outputs = tuple(request.outputs) if with_outputs else ()
    return _request_head(
        request.model, request.version, outputs, tuple(request.class_count.items()), *parameters
    )


@lru_cache(maxsize=256)
def _request_head(
    model: str,
    version: str,
    outputs: tuple[str, ...],
    class_count: tuple[tuple[str, int], ...],
    *parameters: tuple[str, type, Any],
) -> bytes:
    message = service_pb2.ModelInferRequest(
        model_name=model, model_version=version, outputs=[{"name": n} for n in outputs]
    )
    for name, count in class_count:
        message.outputs[outputs.index(name)].parameters["classification"].int64_param = count
    for name, kind, value in parameters:
        field = "uint64_param" if kind is int and value >= 2**63 else _PARAMETER_FIELDS[kind]
        setattr(message.parameters[name], field, value)
    return bytes(message.SerializeToString())


@lru_cache(maxsize=1024)
def _input_head(name: str, dtype: np.dtype[Any], shape: tuple[int, ...], size: int) -> bytes:
    """Returns an input's description, and the tag and the length that come before its bytes."""
    message = service_pb2.ModelInferRequest()
    message.inputs.add(name=name, datatype=DATATYPES[dtype], shape=shape)
    return b"".join([message.SerializeToString(), _RAW_INPUT_CONTENTS, _varint(size)])


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def decode_responses(answers: list[bytes]) -> InferResponse:
    return joined([decode_response(data) for data in answers])


def decode_response(data: bytes) -> InferResponse:
    """Most responses differ from an earlier one only in their numbers, which are then read with no copy."""
    known = _layouts_by_size.get(len(data))
    if known and all(data.startswith(frame, at - len(frame)) for frame, at, *_ in known):
        outputs = {name: np.ndarray(shape, dtype, data, at) for _, at, name, dtype, shape in known}
        return InferResponse(outputs, {})
    message = service_pb2.ModelInferResponse.FromString(data)
    response = response_of(message, message.raw_output_contents)
    arrays = response.outputs.values()
    if not (response.parameters or any(each.dtype.hasobject for each in arrays)):
        message.ClearField("raw_output_contents")
        frame, at, layout = message.SerializeToString(), 0, []
        for name, array in response.outputs.items():
            frame += _RAW_OUTPUT_CONTENTS + _varint(array.nbytes)
            layout.append((frame, at + len(frame), name, array.dtype, array.shape))
            frame, at = b"", at + len(frame) + array.nbytes
        if len(_layouts_by_size) >= _MOST_LAYOUTS:
            _layouts_by_size.clear()
        _layouts_by_size[at] = layout
    return response


def decode_stream_response(data: bytes) -> InferResponse:
    message = service_pb2.ModelStreamInferResponse.FromString(data)
    if message.error_message:
        raise TritonError(classify(None, message.error_message))
    return response_of(message.infer_response, message.infer_response.raw_output_contents)


def response_of(message: Any, contents: Sequence[bytes]) -> InferResponse:
    """`contents` has the bytes of each output that the message describes."""
    outputs = {
        output.name: _array(output, contents[number] if number < len(contents) else b"")
        for number, output in enumerate(message.outputs)
    }
    parameters = {
        name: getattr(value, field)
        for name, value in message.parameters.items()
        if (field := value.WhichOneof("parameter_choice"))
    }
    return InferResponse(outputs, parameters)


def _array(output: Any, raw: bytes) -> Array:
    return output_array(output.name, output.datatype, tuple(output.shape), raw)
