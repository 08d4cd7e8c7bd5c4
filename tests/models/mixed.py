"""Has outputs of known and of unknown size. The parameter `omit` leaves FIXED out of the answer."""

import json

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        return [answer(request) for request in requests]


def answer(request):
    x, text = (pb.get_input_tensor_by_name(request, name).as_numpy() for name in ("X", "TEXT"))
    outputs = {"TEXT_OUT": text, "FIXED": 2 * x, "SOME": x[:, :7].copy(), "SMALL": np.int32(x[:, :1])}
    if json.loads(request.parameters()).get("omit"):
        del outputs["FIXED"]
    return pb.InferenceResponse([pb.Tensor(name, array) for name, array in outputs.items()])
