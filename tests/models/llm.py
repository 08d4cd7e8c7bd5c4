"""Stands in for TensorRT-LLM's two backends and for vLLM, and has their limits.

Like them, it works on many requests at once. With the parameter `wait_for`, it answers none until that many
are in flight.
"""

import json
import threading

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        self.barriers = {}

    def execute(self, requests):
        for request in requests:
            count = json.loads(request.parameters()).get("wait_for", 1)
            barrier = self.barriers.setdefault(count, threading.Barrier(count))
            inputs = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
            arguments = (request.get_response_sender(), inputs, barrier)
            threading.Thread(target=respond, args=arguments, daemon=True).start()


def respond(sender, inputs, barrier):
    barrier.wait()
    sender.send(answer(inputs), flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def answer(inputs):
    if "text_input" in inputs:
        stops = inputs.get("sampling_param_stop", [])
        text = b"|".join([inputs["text_input"][0].upper(), *stops])
        return pb.InferenceResponse([pb.Tensor("text_output", np.array([text], object))])
    if len(inputs["input_ids"]) > 1:
        return pb.InferenceResponse(error=pb.TritonError("a batch over 1 needs the decoupled policy"))
    generated = np.arange(inputs["request_output_len"].item(), dtype=np.int32)
    return pb.InferenceResponse(
        [pb.Tensor("output_ids", np.append(inputs["input_ids"], generated)[None, None])]
    )
