"""The order in which a block's rows run, and the segments that a stretch of that order makes."""

from collections.abc import Iterator, Mapping
from itertools import groupby

import numpy as np

from tritonq.core.tensors import Array, Column, row_sizes


def running_order(tensors: Mapping[str, Column], *, by_length: bool) -> Array | None:
    """Returns a stable sort by shape and then by length of text, or None if the rows are in that order.

    Every task of a job must find the same order, since commits count in it. It is part of the stored format.
    """
    ragged = [column for column in tensors.values() if isinstance(column, list)]
    text = [column for column in tensors.values() if by_length and _is_text(column)]
    if not (ragged or text) or len((ragged or text)[0]) == 1:
        return None
    keys = [np.sum([row_sizes(column) for column in text], axis=0)] if text else []
    if ragged:
        shapes = [tuple(row.shape for row in rows) for rows in zip(*ragged, strict=True)]
        ranks = {shape: rank for rank, shape in enumerate(sorted(set(shapes)))}
        keys.append(np.array([ranks[shape] for shape in shapes]))
    order = np.lexsort(keys)
    return order if (np.diff(order) < 0).any() else None


def uniform_runs(
    tensors: Mapping[str, Column], order: Array | None, begin: int, end: int
) -> Iterator[tuple[int, int, dict[str, Array]]]:
    """Yields positions `begin` to `end` in runs of rows with equal shapes, each stacked into plain arrays."""
    ragged = [column for column in tensors.values() if isinstance(column, list)]
    if order is None and not ragged:
        yield begin, end, {name: np.asarray(column[begin:end]) for name, column in tensors.items()}
        return
    rows = range(begin, end) if order is None else order[begin:end].tolist()
    for _, same in groupby(rows, key=lambda row: [(c[row].shape, c[row].dtype) for c in ragged]):
        run = list(same)
        yield begin, begin + len(run), {name: _stack(column, run) for name, column in tensors.items()}
        begin += len(run)


def _stack(column: Column, rows: list[int]) -> Array:
    return np.stack([column[row] for row in rows]) if isinstance(column, list) else column[rows]


def _is_text(column: Column) -> bool:
    return any(row.dtype.hasobject for row in column) if isinstance(column, list) else column.dtype.hasobject
