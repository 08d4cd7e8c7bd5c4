"""Your own code before and after a Triton model, such as tokenising and pooling. See `docs/processors.md`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

__all__ = ["Processor", "TensorSpec"]


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that jobs give or get, such as `TensorSpec("FP32", [384])`."""

    datatype: str
    """Triton's name for the type, such as "INT64" or "BYTES"."""
    dims: Sequence[int]
    """The shape of one row, without the batch axis. -1 is any size."""
    optional: bool = False
    """Jobs may leave this input out."""


class Processor:
    """The base class of processors. A subclass overrides either method, or both.

    Each instance lives in a process of its own and gets one chunk at a time, so it needs no locks. Axis 0 of
    every array is the chunk's rows, which may belong to several jobs. `__init__` gets `processor_args`.
    """

    inputs: Mapping[str, TensorSpec] = {}
    """What jobs give. Left empty, they give the Triton model's own inputs."""
    outputs: Mapping[str, TensorSpec] = {}
    """What jobs get. Left empty, they get the Triton model's own outputs."""

    def preprocess(self, inputs: dict[str, NDArray[Any]]) -> Mapping[str, Any]:
        """Returns the Triton model's inputs for one chunk. A BYTES input is an object array of `bytes`."""
        return inputs

    def postprocess(
        self, outputs: dict[str, NDArray[Any]], model_inputs: dict[str, NDArray[Any]]
    ) -> Mapping[str, Any]:
        """Returns the job's outputs for one chunk, each as an array, or as a list with one for each row."""
        return outputs
