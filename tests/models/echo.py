"""Gives back whichever of its optional inputs it got, one of each type."""

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([echo(tensor) for tensor in request.inputs()]) for request in requests]


def echo(tensor):
    name = tensor.name().replace("IN_", "OUT_")
    if name == "OUT_BF16":  # NumPy has no such type.
        return pb.Tensor.from_dlpack(name, tensor.to_dlpack())
    return pb.Tensor(name, np.array(tensor.as_numpy()))
