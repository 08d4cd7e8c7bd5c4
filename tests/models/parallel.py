"""Works on any number of requests at once, and answers with how many it was working on.

A request takes its parameter `seconds`, or 0.1. Once `enough` are running, none waits any more.
If the model is decoupled, a first response comes at once.
"""

import json
import threading

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        self.senders, self.has_enough = set(), threading.Event()
        self.decoupled = pb.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))

    def execute(self, requests):
        for request in requests:
            self.senders.add(sender := request.get_response_sender())
            if self.decoupled:
                sender.send(response(len(self.senders)))
            told, at_once = json.loads(request.parameters()), len(self.senders)
            if at_once == told.get("enough"):
                self.has_enough.set()
            threading.Thread(target=self.finish, args=[sender, at_once, told.get("seconds", 0.1)]).start()

    def finish(self, sender, at_once, seconds):
        self.has_enough.wait(seconds)
        self.senders.remove(sender)
        sender.send(response(at_once), flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def response(at_once):
    return pb.InferenceResponse([pb.Tensor("Y", np.array([[at_once]], np.float32))])
