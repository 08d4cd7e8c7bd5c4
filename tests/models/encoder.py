"""Reads token ids like a BERT model: each token's state depends on its whole row, but not on masked tokens.

It refuses more than 300 tokens. Parameters: `journal` (a file that gets a line for each call), and `sleep`.
"""

import json
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request, len(requests)) for request in requests]

    def answer(self, request, batched_with):
        ids, mask = (
            pb.get_input_tensor_by_name(request, n).as_numpy() for n in ("input_ids", "attention_mask")
        )
        told = json.loads(request.parameters())
        time.sleep(told.get("sleep", 0))
        if "journal" in told:
            with Path(told["journal"]).open("a") as file:
                call = {"rows": mask.sum(axis=1).tolist(), "width": ids.shape[1], "requests": batched_with}
                file.write(json.dumps(call | {"to": time.time()}) + "\n")
        if ids.shape[1] > 300:
            return pb.InferenceResponse(error=pb.TritonError("too many tokens", pb.TritonError.INVALID_ARG))
        total = (ids * mask).sum(axis=1, keepdims=True)
        states = np.stack([ids, ids + total], axis=-1).astype(np.float32)
        return pb.InferenceResponse(
            [pb.Tensor("states", states), pb.Tensor("total", total.astype(np.float32))]
        )
