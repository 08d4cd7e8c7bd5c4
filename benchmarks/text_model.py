"""all-MiniLM-L6-v2 for Triton's Python backend: a text in, a unit vector out."""

import os
from pathlib import Path
from typing import Any

# onnxruntime reads this as it loads. A demo should report to nobody.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton
from tokenizers import Tokenizer

MAX_TOKENS = 256


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"])
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.enable_truncation(MAX_TOKENS)
        self.tokenizer.enable_padding()  # To the longest row of a request.
        options = onnxruntime.SessionOptions()
        # Redis and the workers share these cores: count only ours, and don't spin on them while idle.
        options.intra_op_num_threads = min(len(os.sched_getaffinity(0)), 8)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        weights = str((folder / "model.onnx").resolve())
        self.session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        rows = triton.get_input_tensor_by_name(request, "TEXT").as_numpy()
        try:
            texts = [row.decode() for row in rows.ravel()]
        except UnicodeDecodeError as error:
            refusal = triton.TritonError(f"TEXT is not UTF-8: {error}", triton.TritonError.INVALID_ARG)
            return triton.InferenceResponse(error=refusal)
        return triton.InferenceResponse([triton.Tensor("EMBEDDING", self.embed(texts))])

    def embed(self, texts: list[str]) -> Any:
        encoded = self.tokenizer.encode_batch(texts)
        ids = np.array([each.ids for each in encoded], np.int64)
        mask = np.array([each.attention_mask for each in encoded], np.int64)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        tokens = self.session.run(["last_hidden_state"], feed)[0]
        pooled = (tokens * mask[:, :, None].astype(np.float32)).sum(axis=1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
