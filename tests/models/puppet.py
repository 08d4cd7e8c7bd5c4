"""Multiplies by its version plus one, and misbehaves as the request's parameters and rows tell it to.

Parameters: `journal` (a file that gets a line for each call), `sleep` and `sleep_per_row` (seconds),
`fail_first` (calls in the journal), `fail_while` (a file), `most_rows` (out of memory above it),
`widen` (repeats each output row), `drop_row` (answers with a row too few),
`hold_while` (a file; the answer waits until it is gone).
"""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

RAISES, REJECTS, KILLS_MODEL, KILLS_TRITON, UNAVAILABLE, WIDENS = -1.0, -2.0, -3.0, -4.0, -5.0, -9.0


class TritonPythonModel:
    def initialize(self, args):
        self.factor = np.float32(int(args["model_version"]) + 1)

    def execute(self, requests):
        return [self.answer(request, len(requests)) for request in requests]

    def answer(self, request, batched_with):
        x = pb.get_input_tensor_by_name(request, "X").as_numpy()
        told = json.loads(request.parameters())
        firsts = x[:, 0] if x.size else x.reshape(-1)
        # Triton passes on calls that were canceled in its queue. Slow ones would hold up the next test.
        was_canceled = told.keys() & {"sleep", "sleep_per_row"} and request.is_cancelled()
        calls = note(told, rows=firsts.tolist(), requests=batched_with)
        if was_canceled:
            return refusal("canceled", pb.TritonError.CANCELLED)

        while "hold_while" in told and Path(told["hold_while"]).exists():
            time.sleep(0.01)
        wake_at = time.monotonic() + told.get("sleep", 0) + told.get("sleep_per_row", 0) * len(x)
        while (left := wake_at - time.monotonic()) > 0:
            if left > 0.05 and request.is_cancelled():
                note(told, rows=[], canceled=True)
                return refusal("canceled", pb.TritonError.CANCELLED)
            time.sleep(min(left, 0.02))

        if KILLS_TRITON in firsts:
            os.kill(os.getppid(), signal.SIGKILL)
        if KILLS_MODEL in firsts or KILLS_TRITON in firsts:
            os._exit(1)
        if RAISES in firsts:
            raise ValueError("a poisoned row")
        if UNAVAILABLE in firsts:
            return refusal("come back later", pb.TritonError.UNAVAILABLE)
        if REJECTS in firsts:
            return refusal("a row is out of range", pb.TritonError.INVALID_ARG)
        if calls <= told.get("fail_first", 0) or ("fail_while" in told and Path(told["fail_while"]).exists()):
            return refusal("the accelerator hiccuped", pb.TritonError.INTERNAL)
        if len(x) > told.get("most_rows", len(x)):
            return refusal("CUDA out of memory", pb.TritonError.INTERNAL)
        if WIDENS in firsts:
            told["widen"] = 2
        y = np.tile(x, told["widen"]) * self.factor if "widen" in told else x * self.factor
        return pb.InferenceResponse([pb.Tensor("Y", y[1:] if told.get("drop_row") else y)])


def note(told, **call):
    """Returns how many calls the journal has, where that matters."""
    if "journal" in told:
        with Path(told["journal"]).open("a") as journal:
            journal.write(json.dumps({"at": time.time(), "triton": os.getppid(), **call}) + "\n")
    return Path(told["journal"]).read_text().count("\n") if "fail_first" in told else 1


def refusal(message, code):
    return pb.InferenceResponse(error=pb.TritonError(message, code))
