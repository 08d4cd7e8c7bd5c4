"""The stored forms of tensors: input blocks and output pieces. `docs/stored-format.md` describes them.

A position is a row's place in the order in which a job runs. Where that differs from the order
in which it was given, `rows` holds the row number of each position.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import msgpack
import numpy as np

from tritonq.core.layout import Form, KnownLayouts, Layout, byte_count
from tritonq.core.tensors import Array, Column, is_plain, pack, unpack

T = TypeVar("T")
Label = int | str
BLOCK_BYTES = (1 << 20) - 8192
"""Just under 1 MiB with the framing, since jemalloc rounds anything more up to 1.25 MiB."""
SORTABLE_ROWS = 1024
"""The most rows in a block of text or of mixed shapes, and so the furthest that sorting moves a row."""
BARE = ""
"""The name of an input that was given without one."""
_known = KnownLayouts()


class Unreadable(Exception):
    """Stored bytes are not what tritonq wrote."""


@dataclass(slots=True)
class Block:
    tensors: dict[str, Column]
    rows: Array | None = None
    sequences: Sequence[tuple[Label, int, int]] = ()
    """The label and the span of each sequence that starts in this block."""

    def buffers(self) -> list[Any]:
        """The stored form, in parts that may be views of the tensors."""
        return _encode([self.tensors], self.rows, {"sequences": self.sequences} if self.sequences else {})

    def layout(self) -> Layout | None:
        """That of its stored form, if it holds plain numbers and nothing else."""
        return None if self.sequences or self.rows is not None else _layout_of([self.tensors])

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
        fields = {name: value for name, value in extras.items() if value}
        return b"".join(_encode([self.tensors], self.rows, fields))

    @classmethod
    def decode(cls, data: bytes) -> Piece:
        return _decode(cls, data)


def encode_joined(parts: Sequence[Mapping[str, Array]], rows: Array | None) -> bytes:
    """The piece whose outputs are these, joined along axis 0."""
    return b"".join(_encode(parts, rows, {}))


def encode_index(starts: Sequence[int]) -> bytes:
    """The first position of each block, and then the number of rows."""
    return np.array(starts, "<u4").tobytes()


def decode_index(data: bytes) -> list[int]:
    starts: list[int] = np.frombuffer(data, "<u4").tolist()
    return starts


def _encode(parts: Sequence[Mapping[str, Any]], rows: Array | None, fields: dict[str, Any]) -> list[Any]:
    if rows is None and not fields and (layout := _layout_of(parts)):
        return layout.write(parts)
    fields["tensors"] = {
        name: pack(np.concatenate([part[name] for part in parts]) if len(parts) > 1 else column)
        for name, column in parts[0].items()
    }
    if rows is not None:
        fields["rows"] = rows.astype("<u4").tobytes()
    return [msgpack.Packer(buf_size=4096).pack(fields)]


def _decode(kind: Callable[..., T], data: bytes) -> T:
    if tensors := _known.read(data):
        return kind(tensors)
    try:
        fields = msgpack.unpackb(data)
        fields["tensors"] = {name: unpack(packed) for name, packed in fields["tensors"].items()}
        if "rows" in fields:
            fields["rows"] = np.frombuffer(fields["rows"], "<u4")
        elif len(fields) == 1 and (layout := _layout_of([fields["tensors"]])):
            _known.add(layout)
        return kind(**fields)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise Unreadable(str(error)) from None


def _layout_of(parts: Sequence[Mapping[str, Any]]) -> Layout | None:
    forms: list[Form] = []
    for name, first in parts[0].items():
        if isinstance(first, list):
            return None
        joined = len(parts) > 1 and (sum(len(part[name]) for part in parts), *first.shape[1:])
        forms.append((name, first.dtype, joined or first.shape))
    return _layout(*forms)


@lru_cache(maxsize=256)
def _layout(*forms: Form) -> Layout | None:
    """What msgpack writes around these tensors' numbers, if they are all plain ones."""
    if not (forms and all(is_plain(dtype) for _, dtype, _ in forms)):
        return None
    packer, frames = msgpack.Packer(buf_size=256), []
    for form in forms:
        name, dtype, shape = form
        kind, described = pack(np.empty(0, dtype))
        without_numbers = packer.pack(name) + packer.pack([kind, described | {b"shape": shape}])
        frames.append(without_numbers.removesuffix(_bin_head(0)) + _bin_head(byte_count(form)))
    opening = packer.pack_map_header(1) + packer.pack("tensors") + packer.pack_map_header(len(forms))
    return Layout(forms, [opening + frames[0], *frames[1:]])


def _bin_head(size: int) -> bytes:
    """How msgpack begins that many bytes."""
    marker, width = (b"\xc4", 1) if size < 1 << 8 else (b"\xc5", 2) if size < 1 << 16 else (b"\xc6", 4)
    return marker + size.to_bytes(width)
