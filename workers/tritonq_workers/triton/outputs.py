"""Reads an output tensor's bytes, which are the same over every transport."""

import math

from tritonq.core.tensors import DTYPES, Array, from_raw
from tritonq_workers.triton.failures import Cause, Failure, TritonError


def output_array(name: str, datatype: str, shape: tuple[int, ...], raw: bytes | memoryview) -> Array:
    """Raises `TritonError` unless the bytes are exactly those of such a tensor."""
    if (flat := from_raw(raw, DTYPES[datatype], math.prod(shape))) is not None:
        return flat.reshape(shape)
    hint = "" if raw else ": this Triton's Python backend does that under NumPy 2, so give the model numpy<2"
    message = f"output {name!r} is {datatype} {list(shape)} but has {len(raw)} bytes{hint}"
    raise TritonError(Failure(Cause.MALFORMED, message))
