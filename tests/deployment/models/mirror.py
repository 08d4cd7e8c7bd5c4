"""Answers each row with its request's parameters, which hold the headers that Triton forwards.

It adds `call`, which counts its requests, and waits while the file that `hold_while` names is there.
"""

import itertools
import json
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    calls = itertools.count()

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        seen = json.loads(request.parameters()) | {"call": next(self.calls)}
        if "hold_while" in seen:
            file = Path(seen["hold_while"])
            file.write_text("held")
            while file.exists():
                time.sleep(0.01)
        rows = len(pb.get_input_tensor_by_name(request, "X").as_numpy())
        return pb.InferenceResponse([pb.Tensor("SEEN", np.full((rows, 1), json.dumps(seen), object))])
