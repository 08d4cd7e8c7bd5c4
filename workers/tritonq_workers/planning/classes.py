"""The `class_count` option: Triton's classification extension, which gives an output's top classes."""

import math
from collections.abc import Sequence

import numpy as np

from tritonq.core.options import InferenceOptions
from tritonq.core.tensors import Array
from tritonq_workers.planning.spec import ModelSpec, TensorSpec
from tritonq_workers.planning.validation import JobRejected, check_outputs

_UNRANKED = ("BOOL", "BYTES", "FP16", "BF16")


def requested_outputs(options: InferenceOptions, spec: ModelSpec) -> Sequence[str]:
    """A request that names one output gets no others, so with `class_count` it has to name them all."""
    return options.outputs or (list(spec.outputs) if options.class_count else ())


def check_classes(options: InferenceOptions, spec: ModelSpec, chunk_rows: int) -> None:
    check_outputs(options.class_count, spec)
    for name in options.class_count:
        if spec.outputs[name].datatype in _UNRANKED:
            raise JobRejected(
                f"Triton cannot rank output {spec.outputs[name]}: class_count needs integers, FP32 or FP64"
            )
        if chunk_rows > 1 and not (spec.wrapped or spec).max_batch_size:
            raise JobRejected(
                f"model {spec.name!r} has max_batch_size 0, so Triton would rank the classes of all the rows "
                "in a request together: pass batch_size=1 with class_count"
            )


def check_unchanged(options: InferenceOptions, trim: Sequence[str], *, has_postprocess: bool) -> None:
    """Triton does the ranking, so it cannot rank an output that the worker has yet to make or cut."""
    for name in options.class_count:
        if has_postprocess or name in trim:
            step = "the processor's postprocess" if has_postprocess else "`trim`"
            raise JobRejected(
                f"class_count ranks Triton's own outputs, but {name!r} goes through {step}: leave it out"
            )


def no_classes(output: TensorSpec, count: int) -> Array:
    """Returns zero rows of a classified output."""
    return np.empty((0, count if -1 in output.dims else min(count, math.prod(output.dims))), object)
