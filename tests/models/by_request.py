"""Models whose answer is made for a request as a whole. The config's parameter `mode` chooses one.

`rows` doubles X. `objects` gives a row [tag, k] for each of the `count` objects in a picture [count, tag].
`normalize` divides a request by its sum. `summary` gives the sum of X, twice, with no batch axis.
"""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

MODES = {
    "rows": lambda x: 2 * x,
    "objects": lambda x: np.reshape(
        [[tag, k] for count, tag in x.reshape(-1, 2) for k in range(int(count))], (-1, 2)
    ),
    "normalize": lambda x: x / x.sum(),
    "summary": lambda x: np.full(2, x.sum()),
}


class TritonPythonModel:
    def initialize(self, args):
        self.compute = MODES[json.loads(args["model_config"])["parameters"]["mode"]["string_value"]]

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        x = pb.get_input_tensor_by_name(request, "X").as_numpy()
        if journal := json.loads(request.parameters()).get("journal"):
            with Path(journal).open("a") as file:
                file.write(json.dumps({"rows": x.tolist()}) + "\n")
        return pb.InferenceResponse([pb.Tensor("Y", self.compute(x).astype(np.float32))])
