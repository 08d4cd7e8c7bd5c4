"""Inference requests and responses as protobuf messages."""

import math
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from tritonq.core.tensors import DATATYPES, DTYPES, PLAIN_TYPES, Array, from_raw, to_raw
from tritonq_workers.triton.failures import Cause, Failure, TritonError, classify
from tritonq_workers.triton.transport import InferRequest, InferResponse

_RAW_INPUT_CONTENTS = b"\x3a"  # The protobuf tag of that field.
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def encode_request(request: InferRequest) -> bytes:
    """Appends the tensors' bytes by hand, which copies them once. Protobuf would copy them three times."""
    message = service_pb2.ModelInferRequest(model_name=request.model, model_version=request.version)
    for name in request.outputs:
        message.outputs.add(name=name)
    for name, value in request.parameters.items():
        field = "uint64_param" if type(value) is int and value >= 2**63 else _PARAMETER_FIELDS[type(value)]
        setattr(message.parameters[name], field, value)
    contents: list[Any] = []
    for name, first in request.inputs[0].items():
        arrays = [part[name] for part in request.inputs]
        shape = (sum(map(len, arrays)), *first.shape[1:]) if len(arrays) > 1 else first.shape
        message.inputs.add(name=name, datatype=DATATYPES[first.dtype], shape=shape)
        if first.dtype.str in PLAIN_TYPES:
            contents += [_field_header(first.itemsize * math.prod(shape)), *map(np.ascontiguousarray, arrays)]
        else:
            raw = b"".join(map(to_raw, arrays))
            contents += [_field_header(len(raw)), raw]
    return b"".join([message.SerializeToString(), *contents])


def decode_response(data: bytes) -> InferResponse:
    return _response(service_pb2.ModelInferResponse.FromString(data))


def decode_stream_response(data: bytes) -> InferResponse:
    message = service_pb2.ModelStreamInferResponse.FromString(data)
    if message.error_message:
        raise TritonError(classify(None, message.error_message))
    return _response(message.infer_response)


def _field_header(size: int) -> bytes:
    """Returns the tag and the varint length that come before one input's bytes."""
    header = bytearray(_RAW_INPUT_CONTENTS)
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


def _response(message: Any) -> InferResponse:
    contents = message.raw_output_contents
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
    shape = tuple(output.shape)
    if (flat := from_raw(raw, DTYPES[output.datatype], math.prod(shape))) is not None:
        return flat.reshape(shape)
    hint = "" if raw else ": this Triton's Python backend does that under NumPy 2, so give the model numpy<2"
    message = f"output {output.name!r} is {output.datatype} {list(shape)} but has {len(raw)} bytes{hint}"
    raise TritonError(Failure(Cause.MALFORMED, message))
