"""The stored forms of tensors: input blocks and output pieces. `docs/stored-format.md` describes them.

A position is a row's place in the order in which a job runs. Where that differs from the order
in which it was given, `rows` holds the row number of each position.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgpack
import numpy as np

from tritonq._tensors import Array, Column, pack, unpack

T = TypeVar("T")
Label = int | str
BLOCK_BYTES = (1 << 20) - 8192
"""Just under 1 MiB with the framing, since jemalloc rounds anything more up to 1.25 MiB."""
SORTABLE_ROWS = 1024
"""The most rows in a block of text or of mixed shapes, and so the furthest that sorting moves a row."""
BARE = ""
"""The name of an input that was given without one."""


class Unreadable(Exception):
    """Stored bytes are not what tritonq wrote."""


@dataclass(slots=True)
class Block:
    tensors: dict[str, Column]
    rows: Array | None = None
    sequences: Sequence[tuple[Label, int, int]] = ()
    """The label and the span of each sequence that starts in this block."""

    def encode(self) -> bytes:
        return _encode(self.tensors, self.rows, {"sequences": self.sequences} if self.sequences else {})

    @classmethod
    def decode(cls, data: bytes) -> Block:
        return _decode(cls, data)


@dataclass(slots=True)
class Piece:
    """The outputs for a span of positions, or the errors, with zero-row tensors to show their form."""

    tensors: Mapping[str, Array]
    rows: Array | None = None
    errors: Sequence[tuple[int, str]] = ()
    whole: bool = False
    """The model took the input whole, so axis 0 of the outputs need not be rows."""
    response: Mapping[str, Any] = field(default_factory=dict)
    """For a decoupled model: `start`, `stop`, `final` and Triton's `parameters`."""

    def encode(self) -> bytes:
        extras = {"errors": self.errors, "whole": self.whole, "response": self.response}
        return _encode(self.tensors, self.rows, {name: value for name, value in extras.items() if value})

    @classmethod
    def decode(cls, data: bytes) -> Piece:
        return _decode(cls, data)


def encode_index(starts: Sequence[int]) -> bytes:
    """The first position of each block, and then the number of rows."""
    return np.array(starts, "<u4").tobytes()


def decode_index(data: bytes) -> list[int]:
    starts: list[int] = np.frombuffer(data, "<u4").tolist()
    return starts


def _encode(tensors: Mapping[str, Column], rows: Array | None, fields: dict[str, Any]) -> bytes:
    fields["tensors"] = {name: pack(column) for name, column in tensors.items()}
    if rows is not None:
        fields["rows"] = rows.astype("<u4").tobytes()
    data: bytes = msgpack.Packer(buf_size=4096).pack(fields)
    return data


def _decode(kind: Callable[..., T], data: bytes) -> T:
    try:
        fields = msgpack.unpackb(data)
        fields["tensors"] = {name: unpack(packed) for name, packed in fields["tensors"].items()}
        if "rows" in fields:
            fields["rows"] = np.frombuffer(fields["rows"], "<u4")
        return kind(**fields)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise Unreadable(str(error)) from None
