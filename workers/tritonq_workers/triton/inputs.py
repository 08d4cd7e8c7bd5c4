"""A request's inputs as raw bytes, which is how every transport sends them."""

import math
from typing import Any

import numpy as np

from tritonq.core.tensors import to_raw
from tritonq_workers.triton.transport import InferRequest

RawForm = tuple[str, np.dtype[Any], tuple[int, ...], int]
"""An input's name, type, shape and size in bytes."""
RawInput = tuple[RawForm, list[Any]]
"""An input's form, and the buffers that hold its bytes."""


def raw_inputs(request: InferRequest) -> list[RawInput]:
    inputs: list[RawInput] = []
    for name, first in request.inputs[0].items():
        arrays = [part[name] for part in request.inputs]
        shape = (sum(map(len, arrays)), *first.shape[1:]) if len(arrays) > 1 else first.shape
        if first.dtype.kind in "biuf":
            size, buffers = first.itemsize * math.prod(shape), [*map(np.ascontiguousarray, arrays)]
            inputs.append(((name, first.dtype, shape, size), buffers))
        else:
            raw = b"".join(map(to_raw, arrays))
            inputs.append(((name, first.dtype, shape, len(raw)), [raw]))
    return inputs
