"""Checks the tensors that a processor returns."""

from collections.abc import Mapping

from tritonq.core.tensors import BFLOAT16, Array, Column
from tritonq.core.text import did_you_mean
from tritonq_workers.planning.spec import TensorSpec
from tritonq_workers.planning.validation import JobRejected, convert


def conform_returned(
    columns: Mapping[str, Column], wanted: Mapping[str, TensorSpec], rows: int
) -> dict[str, Column]:
    """Returns the tensors in the wanted types. Raises `ValueError`, with the tensor's name, for a misfit."""
    expected = f"it must give {', '.join(map(str, wanted.values()))}"
    for name in columns:
        if name not in wanted:
            raise ValueError(f"{name!r} is not declared{did_you_mean(name, wanted)}: {expected}")
    for name, spec in wanted.items():
        if name not in columns and not (spec.optional and columns):
            raise ValueError(f"{name!r} is missing: {expected}")
    conformed: dict[str, Column] = {}
    for name, column in columns.items():
        count = len(column) if isinstance(column, list) or column.ndim else "no"
        if count != rows:
            raise ValueError(f"{name!r} has {count} rows for a chunk of {rows}: axis 0 must be the rows")
        if isinstance(column, list):
            conformed[name] = [_conformed(row[None], wanted[name])[0, ...] for row in column]
        else:
            conformed[name] = _conformed(column, wanted[name])
    return conformed


def _conformed(array: Array, wanted: TensorSpec) -> Array:
    if array.ndim == 1 and wanted.dims == (1,):
        array = array.reshape(-1, 1)
    if not wanted.fits(array.shape[1:]):
        raise ValueError(f"rows of shape {list(array.shape[1:])} do not fit {wanted}")
    try:
        if array.dtype.kind in "biufO" or array.dtype == BFLOAT16:
            return convert(array, wanted, range(len(array)))
    except JobRejected:
        pass
    holds = "text" if array.dtype.hasobject else f"{array.dtype} values"
    raise ValueError(f"{wanted} cannot hold the {holds} that it was given")
