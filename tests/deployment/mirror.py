"""The model that shows what reached Triton."""

import json
from pathlib import Path

from tests.models import config, tensor

FORWARD_HEADERS = "--grpc-header-forward-pattern=authorization|x-.*|trace.*|baggage"


def mirror(max_batch_size=8, more=""):
    inputs, outputs = [tensor("X", "FP32", [-1])], [tensor("SEEN", "BYTES", [1])]
    return Path(__file__).parent / "models/mirror.py", config(max_batch_size, inputs, outputs, more)


def seen(job):
    return json.loads(job.result(timeout=60)["SEEN"][0, 0])
