"""Checks a job's tensors against the model, and converts them where no value changes."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from tritonq.core.codec import UNNAMED, Block
from tritonq.core.tensors import BFLOAT16, DTYPES, Array, is_float
from tritonq.core.text import did_you_mean
from tritonq_workers.planning.spec import ModelSpec, TensorSpec


class JobRejected(Exception):
    """A job cannot run as it stands, and no retry would change that."""

    def __init__(self, message: str, code: str = "invalid_input", row: int | None = None) -> None:
        super().__init__(message)
        self.code, self.row = code, row


def match_inputs(
    names: Collection[str], spec: ModelSpec, shared: Sequence[str] = ()
) -> dict[str, TensorSpec]:
    """Returns the model's input for each of the job's input names. `shared` names its other inputs."""
    for name in (*names, *shared):
        if name != UNNAMED and name not in spec.inputs:
            raise JobRejected(f"unknown input {name!r}{did_you_mean(name, spec.inputs)}: {_takes(spec)}")
    if UNNAMED in names:
        candidates = _bare_candidates(spec, shared)
        if len(candidates) != 1:
            raise JobRejected(f"a bare array has no name, so pass a dict: {_takes(spec)}")
        return {UNNAMED: candidates[0]}
    for each in spec.inputs.values():
        if not (each.optional or each.name in names or each.name in shared):
            raise JobRejected(f"missing input {each.name!r}: {_takes(spec)}")
    return {name: spec.inputs[name] for name in names}


def join_matrix(block: Block, spec: ModelSpec, shared: Sequence[str], first_row: int) -> None:
    """Makes a table's columns one bare tensor, if the model needs one input and no column has its name."""
    candidates = _bare_candidates(spec, shared)
    if len(candidates) == 1 and spec.inputs.keys().isdisjoint(block.tensors):
        columns = [np.asarray(column) for column in block.tensors.values()]
        rows = range(first_row, first_row + len(columns[0])) if block.rows is None else block.rows
        # Each is converted first, since NumPy's common type for the columns may round large integers.
        block.tensors = {UNNAMED: np.column_stack([convert(each, candidates[0], rows) for each in columns])}


def check_outputs(names: Iterable[str], spec: ModelSpec) -> None:
    for name in names:
        if name not in spec.outputs:
            gives = ", ".join(map(str, spec.outputs.values()))
            hint = did_you_mean(name, spec.outputs)
            raise JobRejected(f"unknown output {name!r}{hint}: model {spec.shown_name!r} gives {gives}")


def shape_rows(array: Array, wanted: TensorSpec, first_row: int) -> Array:
    if wanted.fits(array.shape[1:]):
        return array
    # A flat list of numbers for dims [-1] may as well be one row, so we do not guess.
    if array.ndim == 1 and (wanted.dims == (1,) or (wanted.dims == (-1,) and wanted.datatype == "BYTES")):
        return array.reshape(-1, 1)
    hint = " (for a single row, wrap it in a list)" if wanted.fits(array.shape) else ""
    raise JobRejected(
        f"input {wanted.name!r}, row {first_row}, has shape {list(array.shape[1:])}, but the model "
        f"expects rows of shape {list(wanted.dims)}{hint}",
        row=int(first_row),
    )


def shape_whole(array: Array, wanted: TensorSpec) -> Array:
    """Checks the input of a model with no batch axis, whose dims describe all that one request holds."""
    if wanted.fits(array.shape):
        return array
    if array.ndim == 1 and wanted.dims[1:] == (1,) and wanted.fits((len(array), 1)):
        return array.reshape(-1, 1)
    remedy = "the job's batch_size splits axis 0"
    if wanted.fits(array.shape[1:]):
        remedy = "batch_size=1 makes each row a request"
    raise JobRejected(
        f"input {wanted.name!r} has shape {list(array.shape)}, but the model expects {list(wanted.dims)}: it "
        f"has max_batch_size 0, so it gets the input whole unless {remedy}"
    )


def convert(array: Array, wanted: TensorSpec, rows: Sequence[int] | Array) -> Array:
    """Returns the array in the model's type. `rows` holds its row numbers, for an error message."""
    dtype = DTYPES[wanted.datatype]
    if array.dtype == dtype:
        return array
    if array.size == 0:
        return np.empty(array.shape, dtype)
    if array.dtype.hasobject or dtype.hasobject:
        holds = "text" if array.dtype.hasobject else "numbers"
        message = f"input {wanted.name!r}, row {rows[0]}, holds {holds}, but the model expects {wanted}"
        raise JobRejected(message, row=int(rows[0]))

    source = array.astype(np.float32) if array.dtype == BFLOAT16 else array
    with np.errstate(all="ignore"):
        converted = source.astype(dtype)
        kept = (
            np.isfinite(converted) | ~np.isfinite(source)
            if is_float(dtype)
            else _representable(source, dtype)
        )
    if not kept.all():
        where = np.unravel_index(np.argmin(kept), kept.shape)
        raise JobRejected(
            f"input {wanted.name!r}, row {rows[int(where[0])]}, holds {source[where].item()!r}, which "
            f"{wanted.datatype} cannot hold: the model expects {wanted}",
            row=int(rows[int(where[0])]),
        )
    return converted


def _representable(source: Array, dtype: np.dtype[np.generic]) -> Array:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype.str).min, np.iinfo(dtype.str).max)
    if source.dtype.kind == "f":
        wide = source.astype(np.float64)
        # The bound above is a power of two, which a float holds exactly where `high` would round up.
        return np.asarray((wide == np.trunc(wide)) & (wide >= low) & (wide < float(high + 1)))
    source = source.astype(np.uint8) if source.dtype.kind == "b" else source
    own = np.iinfo(source.dtype)
    return np.asarray((source >= max(low, own.min)) & (source <= min(high, own.max)))


def _bare_candidates(spec: ModelSpec, shared: Sequence[str]) -> list[TensorSpec]:
    others = [each for each in spec.inputs.values() if each.name not in shared]
    return [each for each in others if not each.optional] or others


def _takes(spec: ModelSpec) -> str:
    return f"model {spec.shown_name!r} takes {', '.join(map(str, spec.inputs.values()))}"
