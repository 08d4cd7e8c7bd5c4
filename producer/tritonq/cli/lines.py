"""Which line of its file each row came from. The job's metadata keeps this for a later `tritonq result`."""

from __future__ import annotations

import contextlib
import re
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
    """None for a job that came from no file with lines. Its metadata may be anything."""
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
        named = re.search(r"\brow (\d{1,10})\b", str(error))
        if named and lines is not None and (row := int(named[1])) < len(lines):
            error.args = (f"{error} (row {row} is line {lines[row]} of the file)",)
        raise
