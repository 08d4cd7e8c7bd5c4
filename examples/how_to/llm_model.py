"""Stands in for Triton's vLLM backend on a CPU: it has vLLM's tensors, and runs SmolLM2-135M in NumPy.

It answers one prompt at a time, always takes the likeliest token, and reads only `max_tokens`.
"""

import json
from pathlib import Path

import numpy as np
import safetensors
import triton_python_backend_utils as triton
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

LAYERS, HEADS, KEY_HEADS, HEAD_WIDTH, ROPE_THETA, END = 30, 9, 3, 64, 100_000, 2


class TritonPythonModel:
    def initialize(self, args):
        folder = Path(args["model_repository"], args["model_version"])
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.weights = {}
        for name, tensor in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
            bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16  # BF16 is half an FP32.
            self.weights[name.removesuffix(".weight")] = bits.view(np.float32).reshape(tensor["shape"])

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            given = {tensor.name(): tensor.as_numpy()[0] for tensor in request.inputs()}
            max_tokens = json.loads(given.get("sampling_parameters", "{}")).get("max_tokens", 16)
            pieces = self.generate(given["text_input"].decode(), max_tokens, request.is_cancelled)
            for piece in pieces if given.get("stream") else ["".join(pieces)]:
                text = triton.Tensor("text_output", np.array([piece.encode()], object))
                sender.send(triton.InferenceResponse([text]))
            sender.send(flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def generate(self, prompt, max_tokens, is_canceled):
        ids, decoder = self.tokenizer.encode(prompt).ids, DecodeStream(skip_special_tokens=True)
        cache = [np.zeros((2, KEY_HEADS, 0, HEAD_WIDTH), np.float32)] * LAYERS
        for _ in range(max_tokens):
            ids = [self.next_token(ids, cache)]
            if ids == [END] or is_canceled():
                return
            if piece := decoder.step(self.tokenizer, ids[0]):
                yield piece

    def next_token(self, ids, cache):
        """Runs the Llama layers on the new tokens. `cache` has the keys and values of the earlier ones."""
        w, seen = self.weights, cache[0].shape[2]
        positions = np.arange(seen, seen + len(ids))[:, None]
        later = np.where(np.arange(seen + len(ids)) > positions, -np.inf, 0).astype(np.float32)
        angles = (positions / ROPE_THETA ** (np.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)).astype(np.float32)
        x = w["model.embed_tokens"][ids]
        for number in range(LAYERS):
            layer = f"model.layers.{number}"
            y = norm(x, w[f"{layer}.input_layernorm"])
            q, k, v = (by_head(y @ w[f"{layer}.self_attn.{name}_proj"].T) for name in "qkv")
            cache[number] = np.concatenate([cache[number], [rotate(k, angles), v]], axis=2)
            k, v = cache[number].repeat(HEADS // KEY_HEADS, axis=1)
            scores = rotate(q, angles) @ k.transpose(0, 2, 1) / HEAD_WIDTH**0.5 + later
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            y = (shares / shares.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(len(ids), -1)
            x = x + y @ w[f"{layer}.self_attn.o_proj"].T
            y = norm(x, w[f"{layer}.post_attention_layernorm"])
            gate, up = y @ w[f"{layer}.mlp.gate_proj"].T, y @ w[f"{layer}.mlp.up_proj"].T
            x = x + (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ w[f"{layer}.mlp.down_proj"].T
        return int(np.argmax(w["model.embed_tokens"] @ norm(x[-1], w["model.norm"])))


def norm(x, scale):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(1e-5)) * scale


def by_head(x):
    return x.reshape(len(x), -1, HEAD_WIDTH).transpose(1, 0, 2)


def rotate(x, angles):
    (a, b), cos, sin = np.split(x, 2, axis=-1), np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
