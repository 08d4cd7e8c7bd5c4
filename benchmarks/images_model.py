"""Stands in for a classifier on a GPU: sleeps 8 ms a batch, and gives 1,000 of each image's numbers."""

import time

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.008)
        return [answer(pb.get_input_tensor_by_name(request, "X").as_numpy()) for request in requests]


def answer(images):
    return pb.InferenceResponse([pb.Tensor("Y", images.reshape(len(images), -1)[:, ::150][:, :1000].copy())])
