"""Doubles its input, and has the faults of a model on a GPU. It never notices a canceled request.

Files in the model's folder, where PID is Triton's: while `broken-PID` exists, every request fails with its
text, and while `slow-PID` exists, each takes as many seconds as it says. `journal` lists the calls.
"""

import json
import os
import time
from pathlib import Path

import triton_python_backend_utils as pb

REFUSED, BREAKS, HANGS = -1.0, -6.0, -7.0


class TritonPythonModel:
    def initialize(self, args):
        self.folder = Path(args["model_repository"])

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        x = pb.get_input_tensor_by_name(request, "X").as_numpy()
        told, rows = json.loads(request.parameters()), x[:, 0].tolist()
        broken, slow = (self.folder / f"{name}-{os.getppid()}" for name in ("broken", "slow"))
        with (self.folder / "journal").open("a") as journal:
            journal.write(json.dumps({"triton": os.getppid(), "rows": rows}) + "\n")
        if BREAKS in rows and not broken.exists():
            broken.write_text(told.get("error", "the accelerator is gone"))
        if (error := read(broken)) is not None:
            return pb.InferenceResponse(error=pb.TritonError(error))
        if REFUSED in rows:
            return pb.InferenceResponse(error=pb.TritonError("some row is bad"))
        time.sleep(told["hang"] if HANGS in rows else float(read(slow) or told.get("sleep", 0)))
        return pb.InferenceResponse([pb.Tensor("Y", 2 * x)])


def read(path):
    try:
        return path.read_text()
    except FileNotFoundError:
        return None
