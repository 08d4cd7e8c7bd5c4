"""Inference requests and responses in Triton's binary form: a JSON header, and then the tensors' bytes."""

import zlib
from typing import Any
from urllib.parse import quote

import msgspec

from tritonq.core.options import drop_none
from tritonq.core.tensors import DATATYPES
from tritonq_workers.triton.failures import TritonError
from tritonq_workers.triton.http.errors import not_tritons
from tritonq_workers.triton.http.messages import Request, Response, model_path
from tritonq_workers.triton.inputs import raw_inputs
from tritonq_workers.triton.outputs import output_array
from tritonq_workers.triton.transport import InferRequest, InferResponse

_HEADER_LENGTH = "inference-header-content-length"
_SEQUENCE = "tritonq-sequence-id"
_ZLIB_FORMATS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class _Size(msgspec.Struct):
    binary_data_size: int


class _Output(msgspec.Struct):
    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: _Size


class _Header(msgspec.Struct):
    outputs: list[_Output]
    parameters: dict[str, Any] = {}


def encode_request(request: InferRequest, compression: str) -> Request:
    inputs: list[dict[str, Any]] = []
    buffers: list[Any] = []
    for (name, dtype, shape, size), own in raw_inputs(request):
        buffers += own
        datatype = DATATYPES[dtype]
        inputs.append({"name": name, "datatype": datatype, "shape": shape, "parameters": _Size(size)})
    message = {"inputs": inputs, "parameters": {**request.parameters, "binary_data_output": True}}
    if request.outputs:
        message["outputs"] = [_wanted(name, request.class_count.get(name)) for name in request.outputs]
    header = msgspec.json.encode(message)
    body = b"".join([header, *buffers])
    headers = {_HEADER_LENGTH: str(len(header)), "content-type": "application/octet-stream"}
    if compression != "none":
        body = zlib.compress(body, zlib.Z_BEST_SPEED, _ZLIB_FORMATS[compression])
        headers |= {"content-encoding": compression, "accept-encoding": compression}
    if sequence_id := request.parameters.get("sequence_id"):
        # A load balancer that hashes this header keeps a sequence's steps on one server.
        headers[_SEQUENCE] = quote(str(sequence_id))
    path = model_path(request.model, request.version) + "/infer"
    return Request("POST", path, body, (*request.headers, *headers.items()))


def _wanted(output: str, classes: int | None) -> dict[str, Any]:
    return {"name": output, "parameters": drop_none(binary_data=True, classification=classes)}


def decode_response(response: Response) -> InferResponse:
    """Numbers are views of the response's body."""
    body = memoryview(response.body)
    try:
        at = int(response.headers.get(_HEADER_LENGTH, len(body)))
        header = msgspec.json.decode(body[:at], type=_Header)
    except (ValueError, msgspec.DecodeError):
        raise TritonError(not_tritons(response)) from None
    if at + sum(output.parameters.binary_data_size for output in header.outputs) != len(body):
        raise TritonError(not_tritons(response))
    outputs = {}
    for output in header.outputs:
        start, at = at, at + output.parameters.binary_data_size
        outputs[output.name] = output_array(output.name, output.datatype, output.shape, body[start:at])
    return InferResponse(outputs, header.parameters)
