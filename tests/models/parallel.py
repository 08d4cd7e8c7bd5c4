"""Works on any number of requests at once, for 0.1 s each. It answers with how many it was working on."""

import threading

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        self.senders = set()

    def execute(self, requests):
        for request in requests:
            self.senders.add(sender := request.get_response_sender())
            threading.Timer(0.1, self.respond, [sender, len(self.senders)]).start()

    def respond(self, sender, at_once):
        self.senders.remove(sender)
        response = pb.InferenceResponse([pb.Tensor("Y", np.array([[at_once]], np.float32))])
        sender.send(response, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
