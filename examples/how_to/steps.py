"""The processors that tritonq.toml names. Workers run them before and after each call to Triton."""

import io

import numpy as np
from PIL import Image, ImageOps
from tokenizers import Tokenizer

from tritonq_workers.processing import Processor, TensorSpec


def load_tokenizer(name, max_tokens):
    tokenizer = Tokenizer.from_pretrained(name)
    tokenizer.enable_truncation(max_tokens)
    tokenizer.enable_padding()  # To the longest row of a chunk.
    return tokenizer


def bert_inputs(encoded):
    return {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
        "token_type_ids": np.array([each.type_ids for each in encoded]),
    }


class Embed(Processor):
    inputs = {"TEXT": TensorSpec("BYTES", [1])}
    outputs = {"EMBEDDING": TensorSpec("FP32", [384])}

    def __init__(self, tokenizer):
        self.tokenizer = load_tokenizer(tokenizer, max_tokens=256)

    def preprocess(self, inputs):
        texts = [text.decode() for text in inputs["TEXT"].flat]
        return bert_inputs(self.tokenizer.encode_batch(texts))

    def postprocess(self, outputs, model_inputs):
        mask = model_inputs["attention_mask"][:, :, None].astype(np.float32)
        sums = (outputs["last_hidden_state"] * mask).sum(axis=1)
        return {"EMBEDDING": sums / np.linalg.norm(sums, axis=1, keepdims=True)}


class Rerank(Processor):
    inputs = {"QUERY": TensorSpec("BYTES", [1]), "PASSAGE": TensorSpec("BYTES", [1])}
    outputs = {"SCORE": TensorSpec("FP32", [1])}

    def __init__(self, tokenizer):
        self.tokenizer = load_tokenizer(tokenizer, max_tokens=512)

    def preprocess(self, inputs):
        pairs = zip(inputs["QUERY"].flat, inputs["PASSAGE"].flat, strict=True)
        return bert_inputs(self.tokenizer.encode_batch([(q.decode(), p.decode()) for q, p in pairs]))

    def postprocess(self, outputs, model_inputs):
        return {"SCORE": outputs["logits"]}


class DecodeJpeg(Processor):
    inputs = {"JPEG": TensorSpec("BYTES", [1])}

    def preprocess(self, inputs):
        pictures = [Image.open(io.BytesIO(data), formats=["JPEG"]) for data in inputs["JPEG"].flat]
        squares = [ImageOps.fit(ImageOps.exif_transpose(p).convert("RGB"), (224, 224)) for p in pictures]
        pixels = (np.stack(squares) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return {"pixels": pixels.transpose(0, 3, 1, 2).astype(np.float32)}
