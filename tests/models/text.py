"""Repeats each text TIMES times, adds END if given, and tells the longest text in the row's chunk."""

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        return [answer({tensor.name(): tensor.as_numpy() for tensor in each.inputs()}) for each in requests]


def answer(inputs):
    repeated = inputs["TEXT"] * inputs["TIMES"].astype(object)
    if "END" in inputs:
        repeated = repeated + inputs["END"]
    length = np.array([[len(text)] for (text,) in inputs["TEXT"]], np.int32)
    outputs = {"REPEATED": repeated, "LENGTH": length, "LONGEST": np.full_like(length, length.max())}
    return pb.InferenceResponse([pb.Tensor(name, array) for name, array in outputs.items()])
