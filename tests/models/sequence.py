"""A stateful model. Its `mode`: the input plus 1 on START, a running sum, or the input plus the id on END.

Parameters: `journal` and `sleep`, as for the puppet. A step of value -999 is refused.
"""

import json
import os
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        self.mode = json.loads(args["model_config"])["parameters"]["mode"]["string_value"]
        self.sums = {}

    def execute(self, requests):
        return [self.step(request) for request in requests]

    def step(self, request):
        given = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
        told, label = json.loads(request.parameters()), request.correlation_id()
        if "journal" in told:
            call = {"rows": [given["X"]], "id": label, "start": given["START"], "end": given["END"]}
            with Path(told["journal"]).open("a") as journal:
                journal.write(json.dumps({"triton": os.getppid(), **call}) + "\n")
        time.sleep(told.get("sleep", 0))
        if given["X"] == -999:
            return pb.InferenceResponse(
                error=pb.TritonError("a step is out of range", pb.TritonError.INVALID_ARG)
            )

        self.sums[label] = given["X"] + (0 if given["START"] else self.sums[label])
        if self.mode == "sum":
            y = self.sums[label]
        else:
            y = given["X"] + (given["START"] if self.mode == "plus_one" else given["END"] * given["CORRID"])
        return pb.InferenceResponse([pb.Tensor("Y", np.array([[y]], np.int32))])
