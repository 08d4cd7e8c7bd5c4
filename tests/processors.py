"""The processors that the tests' workers run. `Embed` misbehaves as its rows tell it to."""

import ctypes
import os
import re
import time
from pathlib import Path

import numpy as np

from tritonq_workers.processing import Processor, TensorSpec


def tokenize(texts):
    """A token is a byte. Returns the encoder's inputs, padded to the longest text."""
    ids = np.zeros((len(texts), max(map(len, texts))), np.int64)
    for row, text in zip(ids, texts, strict=True):
        row[: len(text)] = list(text)
    return {"input_ids": ids, "attention_mask": ids > 0}


class Embed(Processor):
    inputs = {"TEXT": TensorSpec("BYTES", [1]), "NOTE": TensorSpec("BYTES", [1], optional=True)}
    outputs = {"EMBEDDING": TensorSpec("FP32", [2]), "LENGTH": TensorSpec("INT32", [1])}

    def __init__(self, scale=1, needs=None):
        self.scale = scale
        if needs:
            Path(needs).read_bytes()

    def preprocess(self, inputs):
        texts = inputs["TEXT"][:, 0].tolist()
        if "NOTE" in inputs:
            with Path(inputs["NOTE"][0, 0].decode()).open("a") as file:
                file.write(f"{'hang' if b'hang' in texts else time.time()} {os.getpid()}\n")
        if b"raise before" in texts:
            raise ValueError("cannot read this text")
        if b"crash" in texts:
            ctypes.string_at(0)
        if b"hang" in texts:
            re.match(r"(a+)+$", "a" * 64 + "!")  # This holds the GIL.
        return tokenize([text for text in texts if text != b"drop before"] or [b"a", b"b"])

    def postprocess(self, outputs, model_inputs):
        mask = model_inputs["attention_mask"]
        texts = [bytes(row[row > 0].tolist()) for row in model_inputs["input_ids"]]
        if b"raise after" in texts:
            raise KeyError("no such label")
        outputs["states"] *= mask[..., None]
        pooled = self.scale * outputs["states"].sum(axis=1)
        answer = {"EMBEDDING": pooled, "LENGTH": mask.sum(axis=1)}
        for text, change in {
            b"drop after": {"EMBEDDING": pooled[1:]},
            b"extra": {"SURPRISE": pooled},
            b"narrow": {"EMBEDDING": pooled[:, :1]},
        }.items():
            answer |= change if text in texts else {}
        return answer


class Tokenize(Processor):
    inputs = {"TEXT": TensorSpec("BYTES", [1])}

    def preprocess(self, inputs):
        return tokenize(inputs["TEXT"][:, 0])


class Slow(Tokenize):
    """Keeps a file in `folder` while it works on a chunk."""

    def __init__(self, folder):
        self.busy = Path(folder, f"{os.getpid()}.busy")

    def preprocess(self, inputs):
        self.busy.touch()
        time.sleep(0.3)
        self.busy.unlink()
        return super().preprocess(inputs)


class Scale(Processor):
    inputs = {"X": TensorSpec("FP32", [-1]), "BY": TensorSpec("FP32", [1])}

    def preprocess(self, inputs):
        return {"X": inputs["X"] * inputs["BY"]}


class Spell(Processor):
    """Gives each row a list of texts, which end with a NUL."""

    outputs = {"LETTERS": TensorSpec("BYTES", [-1])}

    def postprocess(self, outputs, model_inputs):
        rows = zip(outputs["states"][..., 0], model_inputs["attention_mask"], strict=True)
        return {"LETTERS": [[f"{chr(int(each))}\0" for each in ids[mask > 0]] for ids, mask in rows]}


class Tags(Processor):
    """Adds up the tags of a detector's objects. Its answer has the chunk's rows, whatever the model's has."""

    outputs = {"TAGS": TensorSpec("FP32", [1])}

    def postprocess(self, outputs, model_inputs):
        rows = len(model_inputs["X"])
        return {"TAGS": [outputs["Y"][:, 0].sum()] if rows == 1 else np.resize(outputs["Y"][:, 0], rows)}


class Mistyped(Processor):
    inputs = {"X": TensorSpec("FLOAT", [1])}
