"""A Triton model that sleeps as a GPU would work. It doubles its input, in the way that its config names.

- `batch` sleeps once for each dynamic batch.
- `parallel` answers each request after the sleep, however many there are.
- `generate` spreads the request's `tokens` responses over the sleep. Each holds the request's `seed`, the
  token's number, and how many generations were running.
"""

import json
import sched
import threading
import time

import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
FIRST_TOKEN_SECONDS = 0.05


class TritonPythonModel:
    def initialize(self, args):
        told = {
            name: each["string_value"]
            for name, each in json.loads(args["model_config"])["parameters"].items()
        }
        self.run, self.seconds = getattr(self, told["way"]), float(told["seconds"])
        self.generating = set()
        self.added = threading.Event()
        self.timers = sched.scheduler(time.monotonic, self.pause)
        threading.Thread(target=self.run_timers, daemon=True).start()

    def execute(self, requests):
        responses = self.run(requests)
        self.added.set()
        return responses

    def batch(self, requests):
        done_at = time.monotonic() + self.seconds
        responses = [doubled(request) for request in requests]
        time.sleep(max(0, done_at - time.monotonic()))
        return responses

    def parallel(self, requests):
        for request in requests:
            self.timers.enter(self.seconds, 0, request.get_response_sender().send, (doubled(request), FINAL))

    def generate(self, requests):
        for request in requests:
            told, sender = json.loads(request.parameters()), request.get_response_sender()
            self.generating.add(sender)
            for number, delay in enumerate(np.linspace(FIRST_TOKEN_SECONDS, self.seconds, told["tokens"])):
                self.timers.enter(delay, 0, self.send_token, (sender, told, number))

    def send_token(self, sender, told, number):
        token = np.array([[told["seed"], number, len(self.generating)]], np.float32)
        if is_last := number == told["tokens"] - 1:
            self.generating.remove(sender)
        sender.send(pb.InferenceResponse([pb.Tensor("Y", token)]), FINAL if is_last else 0)

    def pause(self, seconds):
        if seconds and self.added.wait(seconds):
            self.added.clear()

    def run_timers(self):
        while True:
            self.timers.run()
            self.pause(1)


def doubled(request):
    return pb.InferenceResponse([pb.Tensor("Y", 2 * pb.get_input_tensor_by_name(request, "X").as_numpy())])
