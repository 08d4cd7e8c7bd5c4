"""The benchmark's Triton model: doubles its input, after sleeping for as long as its config says."""

import json
import time

import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        self.sleep = float(json.loads(args["model_config"])["parameters"]["sleep"]["string_value"])

    def execute(self, requests):
        responses = []
        for request in requests:
            if self.sleep:
                time.sleep(self.sleep)
            doubled = pb.get_input_tensor_by_name(request, "X").as_numpy() * 2
            responses.append(pb.InferenceResponse([pb.Tensor("Y", doubled)]))
        return responses
