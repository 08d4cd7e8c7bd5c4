"""The demo's processor: it tokenizes texts for all-MiniLM-L6-v2, and pools the model's token vectors."""

import numpy as np
from tokenizers import Tokenizer

from tritonq.core.tensors import Array
from tritonq_workers.processing import Processor, TensorSpec

_MAX_TOKENS = 256


class Embed(Processor):
    inputs = {"TEXT": TensorSpec("BYTES", [1])}
    outputs = {"EMBEDDING": TensorSpec("FP32", [384])}

    def __init__(self, tokenizer: str) -> None:
        self._tokenizer = Tokenizer.from_file(tokenizer)
        self._tokenizer.enable_truncation(_MAX_TOKENS)
        self._tokenizer.enable_padding()  # To the longest row of a chunk.

    def preprocess(self, inputs: dict[str, Array]) -> dict[str, Array]:
        encoded = self._tokenizer.encode_batch([text.decode() for text in inputs["TEXT"].flat])
        ids = np.array([each.ids for each in encoded], np.int64)
        mask = np.array([each.attention_mask for each in encoded], np.int64)
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

    def postprocess(self, outputs: dict[str, Array], model_inputs: dict[str, Array]) -> dict[str, Array]:
        """Returns the mean of each text's token vectors, without the padding, scaled to length 1."""
        mask = model_inputs["attention_mask"].astype(np.float32)
        sums = np.einsum("rt,rtd->rd", mask, outputs["last_hidden_state"])
        return {"EMBEDDING": sums / np.linalg.norm(sums, axis=1, keepdims=True)}
