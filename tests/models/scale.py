"""Sums X over axis 0 and multiplies by BY, so neither its inputs nor its output line up in rows."""

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        return [answer({tensor.name(): tensor.as_numpy() for tensor in each.inputs()}) for each in requests]


def answer(inputs):
    return pb.InferenceResponse([pb.Tensor("TOTAL", inputs["X"].sum(axis=0) * inputs["BY"])])
