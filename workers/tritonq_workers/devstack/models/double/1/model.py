"""The smallest useful Triton model: Y = 2 * X."""

from typing import Any

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        for request in requests:
            x = triton.get_input_tensor_by_name(request, "X").as_numpy()
            responses.append(triton.InferenceResponse([triton.Tensor("Y", 2 * x)]))
        return responses
