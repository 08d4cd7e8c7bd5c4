"""A decoupled model: answers a COUNT of n with the tokens 0 to n - 1. A negative one ends in an error.

Parameters: `journal`, `sleep` (between tokens), `final_on_last` (no empty final response),
`hold_while` (a file; the second token waits until it is gone), `never_final` (silence after the error).
"""

import json
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            count = pb.get_input_tensor_by_name(request, "COUNT").as_numpy()
            arguments = (request.get_response_sender(), count, json.loads(request.parameters()))
            threading.Thread(target=respond, args=arguments, daemon=True).start()


def respond(sender, given, told):
    count = given.item()
    note(told, rows=[count])
    for token in range(abs(count)):
        time.sleep(told.get("sleep", 0))
        while token == 1 and "hold_while" in told and Path(told["hold_while"]).exists():
            if sender.is_cancelled():
                break
            time.sleep(0.01)
        if sender.is_cancelled():
            note(told, rows=[], canceled=True)
            break
        response = pb.InferenceResponse([pb.Tensor("TOKEN", np.full_like(given, token))])
        if told.get("final_on_last") and token == count - 1:
            return sender.send(response, flags=FINAL)
        sender.send(response)
    if count < 0:
        error = pb.TritonError("the stream broke off", pb.TritonError.INVALID_ARG)
        if not told.get("never_final"):
            return sender.send(pb.InferenceResponse(error=error), flags=FINAL)
        sender.send(pb.InferenceResponse(error=error))
        while not sender.is_cancelled():
            time.sleep(0.01)
    return sender.send(flags=FINAL)


def note(told, **call):
    if "journal" in told:
        with Path(told["journal"]).open("a") as journal:
            journal.write(json.dumps(call) + "\n")
