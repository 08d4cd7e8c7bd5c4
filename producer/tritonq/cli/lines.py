"""Which line of its file each row came from. The job's metadata keeps this for a later `tritonq result`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tritonq.core.errors import TritonqError
from tritonq.core.tensors import Array

Run = list[int]
"""Evenly spaced lines: the first, the step, and how many."""


def to_runs(lines: Sequence[int]) -> list[Run]:
    runs: list[Run] = []
    for line in lines:
        if runs and runs[-1][2] == 1:
            runs[-1][1:] = line - runs[-1][0], 2
        elif runs and line == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([line, 1, 1])
    return runs


def from_metadata(metadata: Mapping[str, Any], rows: int) -> Array | None:
    """Returns each row's line, or None if the job's metadata, which may hold anything, does not give them."""
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        runs = np.array(metadata["line_runs"], np.int64).tolist()
        if sum(count for _, _, count in runs) == rows and all(count > 0 for _, _, count in runs):
            return np.concatenate([first + step * np.arange(count) for first, step, count in runs])
    return None


@contextlib.contextmanager
def naming_lines(lines: Array | None) -> Iterator[None]:
    """Adds the line to an error that names a row."""
    try:
        yield
    except TritonqError as error:
        if error.row is not None and lines is not None:
            error.args = (f"{error} (row {error.row} is line {lines[error.row]} of the file)",)
        raise
