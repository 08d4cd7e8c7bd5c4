"""The types that every file reader takes and returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from tritonq.core.codec import UNNAMED
from tritonq.core.status import ModelInfo

LABELS = "--sequence-ids"
"""The name under which a reader gives the column of sequence labels."""


class Format(StrEnum):
    NPY = "npy"
    NPZ = "npz"
    TXT = "txt"
    CSV = "csv"
    TSV = "tsv"
    JSONL = "jsonl"


@dataclass(frozen=True, kw_only=True)
class Hints:
    """The command-line options that describe the file."""

    format: Format | None = None
    columns: Sequence[str] = ()
    labels: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header_line: int | None = None


@dataclass(frozen=True)
class Target:
    """An input of the model. Its type and the shape of a row are unknown until a worker has seen it."""

    name: str = UNNAMED
    datatype: str | None = None
    dims: tuple[int, ...] = (-1,)
    optional: bool = False

    @property
    def numeric(self) -> bool:
        return self.datatype not in (None, "BYTES")

    @property
    def size(self) -> int | None:
        """The number of values in a row, or None if it varies."""
        return None if -1 in self.dims else math.prod(self.dims)

    def shaped(self, values: list[Any]) -> Any:
        """Nests a flat row to the model's shape. If the sizes differ, it returns the row unchanged."""
        if len(values) != self.size:
            return values
        for length in reversed(self.dims):
            values = [values[at : at + length] for at in range(0, len(values), length)]
        return values[0]


@dataclass
class Contents:
    inputs: dict[str, Any]
    lines: list[int] | None = None
    """The line on which each row begins."""
    notes: list[str] = field(default_factory=list)
    """Messages that tell the user what was left out or assumed."""


def targets_of(model: ModelInfo, batch_size: int | None = None) -> list[Target]:
    def row_dims(shape: list[int]) -> tuple[int, ...]:
        """A request of one row cannot fill an axis 0 of several values, so those are in the row."""
        return tuple(shape if batch_size == 1 and shape[0] > 1 else shape[1:])

    optional = {each["name"] for each in model.config.get("input", ()) if each.get("optional")}
    return [
        Target(each["name"], each["datatype"], row_dims(each["shape"]), each["name"] in optional)
        for each in model.metadata.get("inputs", ())
    ]
