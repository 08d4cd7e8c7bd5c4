"""Shared inputs: one row's value, which is stored once and given to every row of its job."""

from collections.abc import Callable

import numpy as np

from tritonq.core.tensors import DATATYPES, Array
from tritonq_workers.planning.spec import ModelSpec, TensorSpec
from tritonq_workers.planning.validation import JobRejected, convert, shape_whole

Shape = Callable[[Array, TensorSpec, int], Array]
"""Fits rows to an input's dims, given the number of the first."""


def shared_rows(stored: dict[str, Array], spec: ModelSpec, shape: Shape) -> dict[str, Array]:
    """Returns each shared input as one row, in the model's shape and type."""
    rows = {}
    for name, row in stored.items():
        wanted = spec.inputs[name]
        has_batch_axis = spec.max_batch_size and row.shape[1:2] == (1,) and wanted.fits(row.shape[2:])
        try:
            rows[name] = convert(shape(row[0] if has_batch_axis else row, wanted, 0), wanted, [0])
        except JobRejected:
            raise _misfit(row, wanted) from None
    return rows


def shared_whole(stored: dict[str, Array], spec: ModelSpec, rows: int) -> dict[str, Array]:
    """Returns the shared inputs of a model that takes its input whole. Only a row's value is repeated."""
    tensors = {}
    for name, row in stored.items():
        wanted, value = spec.inputs[name], row[0, ...]
        try:
            if wanted.fits(value.shape) or row.shape == wanted.dims:
                tensors[name] = convert(
                    value if value.ndim == len(wanted.dims) else row, wanted, [0] * row.size
                )
            else:
                tensors[name] = shape_whole(repeated(convert(row, wanted, [0]), rows), wanted)
        except JobRejected:
            raise _misfit(row, wanted) from None
    return tensors


def repeated(row: Array, rows: int) -> Array:
    """Returns a view, so that the copies are made only as each request is encoded."""
    return np.broadcast_to(row, (rows, *row.shape[1:]))


def _misfit(row: Array, wanted: TensorSpec) -> JobRejected:
    return JobRejected(
        f"shared input {wanted.name!r} is {DATATYPES[row.dtype]} of shape {list(row.shape[1:])}, but the "
        f"model expects {wanted}: give the value of one row, with only values that this type holds"
    )
