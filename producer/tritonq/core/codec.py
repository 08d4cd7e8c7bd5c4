"""The stored forms of tensors: input blocks and output pieces. `docs/stored-format.md` describes them.

A position is a row's place in the order in which its job runs. Where that differs from the order in
which the rows were given, `rows` holds the row number of each position.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import msgpack
import msgpack_numpy
import numpy as np
from msgspec import Struct, ValidationError, convert

from tritonq.core.tensors import BFLOAT16, PLAIN_TYPES, Array, Column, bytes_array

SequenceId = int | str
BLOCK_BYTES = (1 << 20) - 8192
"""Just under 1 MiB with the framing, since Redis's allocator rounds anything more up to 1.25 MiB."""
SORTABLE_ROWS = 1024
"""The most rows in a block of text or of mixed shapes, and so the furthest that sorting moves a row."""
UNNAMED = ""
"""The name of an input that was given as a bare array."""
_MOST_LAYOUTS = 256
_PLAIN_FIELDS = {
    "sequences": list[tuple[SequenceId, int, int]],
    "matrix": bool,
    "errors": list[tuple[int, str]],
    "whole": bool,
}


class Unreadable(Exception):
    """Stored bytes are not what tritonq wrote."""


class _Stored(Struct, gc=False):
    tensors: Mapping[str, Any]

    @classmethod
    def decode(cls, data: bytes | memoryview) -> Self:
        if (layout := _layouts_by_size.get(len(data))) and (tensors := layout.read(data)):
            return cls(tensors)
        try:
            fields = msgpack.unpackb(data)
            fields["tensors"] = cls._unpack_tensors(fields["tensors"])
            for name in fields.keys() & _PLAIN_FIELDS:
                fields[name] = convert(fields[name], _PLAIN_FIELDS[name])
            if "rows" in fields:
                fields["rows"] = np.frombuffer(fields["rows"], "<u4")
            if "shared" in fields:
                fields["shared"] = _unpack_arrays(fields["shared"])
            if "response" in fields:
                fields["response"] = convert(ResponseInfo(**fields["response"])[:], ResponseInfo)
            if len(fields) == 1 and (layout := _layout_of([fields["tensors"]])):
                if len(_layouts_by_size) >= _MOST_LAYOUTS:
                    _layouts_by_size.clear()
                _layouts_by_size[layout.size] = layout
            return cls(**fields)
        except (ValueError, TypeError, KeyError, AttributeError, ValidationError) as error:
            raise Unreadable(str(error)[:200] or "it is not msgpack") from None

    @staticmethod
    def _unpack_tensors(packed: object) -> Mapping[str, Column]:
        return _unpack_arrays(packed)


class Block(_Stored):
    """The inputs for a span of positions."""

    tensors: dict[str, Column]
    rows: Array | None = None
    sequences: Sequence[tuple[SequenceId, int, int]] = ()
    """The id and the span of each sequence that starts in this block."""
    shared: dict[str, Array] | None = None
    """In a job's first block, each shared input as one row."""
    matrix: bool = False
    """The tensors are a table's columns, in its order, and side by side they would make one tensor."""

    def buffers(self) -> list[Any]:
        """Returns the stored form in parts, some of which may be views of the tensors."""
        fields: dict[str, Any] = {"sequences": self.sequences} if self.sequences else {}
        if self.shared:
            fields["shared"] = {name: _pack(row) for name, row in self.shared.items()}
        if self.matrix:
            fields["matrix"] = True
        return _encode([self.tensors], self.rows, fields)

    @staticmethod
    def _unpack_tensors(packed: object) -> Mapping[str, Column]:
        columns = {name: _unpack_column(each) for name, each in convert(packed, dict[str, Any]).items()}
        if not columns:
            raise ValueError("it holds no tensor")
        return columns


class ResponseInfo(NamedTuple):
    """Marks a piece as one response of a decoupled model, to the request for rows `start` to `stop`."""

    start: int
    stop: int
    final: bool
    parameters: dict[str, bool | int | float | str | None]


class Piece(_Stored):
    """The outputs for a span of positions. With `errors`, the tensors have types but zero rows."""

    tensors: Mapping[str, Array]
    rows: Array | None = None
    errors: Sequence[tuple[int, str]] = ()
    whole: bool = False
    """The model took the input whole, so axis 0 of the outputs need not be rows."""
    response: ResponseInfo | None = None

    def encode(self) -> bytes:
        return b"".join(self.buffers())

    def buffers(self) -> list[Any]:
        """Returns the stored form in parts, some of which may be views of the tensors."""
        response = self.response and self.response._asdict()
        extras = {"errors": self.errors, "whole": self.whole, "response": response}
        fields = {name: value for name, value in extras.items() if value}
        return _encode([self.tensors], self.rows, fields)


class OutputItem(Struct, gc=False):
    """A piece between two cursors. Cursors count positions, or for a decoupled model responses."""

    start: int
    stop: int
    piece: Piece
    attempt: int = 1
    stamp: str = ""

    def answers_exactly(self, start: int, stop: int) -> bool:
        """Returns whether the piece has the outputs of rows `start` to `stop`, in order and with no error."""
        piece = self.piece
        is_plain = piece.rows is None and not (piece.errors or piece.response)
        return is_plain and self.start == start and self.stop == stop

    def from_position(self, start: int) -> OutputItem:
        """Returns the item without the rows before `start`."""
        piece, skip = self.piece, max(0, start - self.start)
        tensors = {name: array[skip:] for name, array in piece.tensors.items()}
        rows = None if piece.rows is None else piece.rows[skip:]
        return OutputItem(start, self.stop, Piece(tensors, rows, piece.errors[skip:]))


def encode_joined(parts: Sequence[Mapping[str, Array]], rows: Array | None) -> bytes:
    """Encodes a piece whose outputs are these parts, joined along axis 0."""
    return b"".join(_encode(parts, rows, {}))


def encode_index(starts: Sequence[int]) -> bytes:
    """Encodes a job's block index: the first position of each block, and then the number of rows."""
    return np.array(starts, "<u4").tobytes()


def decode_index(data: bytes | memoryview) -> list[int]:
    starts: list[int] = np.frombuffer(data, "<u4", len(data) // 4).tolist()
    if len(data) % 4 or len(starts) < 2 or starts != sorted({0, *starts}):
        raise Unreadable("its positions do not rise from 0")
    return starts


def _encode(parts: Sequence[Mapping[str, Any]], rows: Array | None, fields: dict[str, Any]) -> list[Any]:
    if rows is None and not fields and (layout := _layout_of(parts)):
        return layout.write(parts)
    fields["tensors"] = {
        name: _pack(np.concatenate([part[name] for part in parts]) if len(parts) > 1 else column)
        for name, column in parts[0].items()
    }
    if rows is not None:
        fields["rows"] = rows.astype("<u4").tobytes()
    return [msgpack.packb(fields)]


def _pack(column: Column) -> list[Any]:
    """Only plain numbers go through msgpack-numpy, since it would pickle anything else."""
    if isinstance(column, list):
        return ["rows", [_pack(row) for row in column]]
    if column.dtype.hasobject:
        return ["bytes", column.ravel().tolist(), column.shape]
    if column.dtype == BFLOAT16:
        return ["bf16", _pack(column.view(np.uint16))[1]]
    return ["array", msgpack_numpy.encode(np.asarray(column, column.dtype.newbyteorder("<"), order="C"))]


def _unpack_column(packed: object) -> Column:
    match packed:
        case ["rows", list(rows)]:
            return [_unpack(row) for row in rows]
    if not (array := _unpack(packed)).ndim:
        raise ValueError("a tensor has no axis of rows")
    return array


def _unpack_arrays(packed: object) -> dict[str, Array]:
    return {name: _unpack(each) for name, each in convert(packed, dict[str, Any]).items()}


def _unpack(packed: Any) -> Array:
    match packed:
        case ["array", {b"nd": True, b"kind": b"", b"type": str(dtype)} as array] if dtype in PLAIN_TYPES:
            numbers: Array = msgpack_numpy.decode(array)
            if list(numbers.shape) == array[b"shape"] and numbers.nbytes == len(array[b"data"]):
                return numbers
        case ["bf16", {b"type": "<u2"} as array]:
            halves: Array = _unpack(["array", array]).view(BFLOAT16)
            return halves
        case ["bytes", list(values), list(shape)] if all(type(value) is bytes for value in values):
            if list((strings := bytes_array(values, tuple(shape))).shape) == shape:
                return strings
    raise ValueError("not a tensor in a form that tritonq writes")


_Form = tuple[str, np.dtype[Any], tuple[int, ...]]


class _Layout:
    """Writes and reads the same bytes as msgpack, for numeric tensors of fixed names, types and shapes.

    Most blocks and pieces differ from the one before only in their numbers. So the bytes between the
    numbers (the frames) are made once, and the numbers are written and read as views, with no copy.
    """

    def __init__(self, forms: Sequence[_Form]) -> None:
        self.size = 0
        self._places: list[tuple[bytes, int, _Form]] = []
        packer = msgpack.Packer()
        frame = packer.pack_map_header(1) + packer.pack("tensors") + packer.pack_map_header(len(forms))
        for name, dtype, shape in forms:
            kind, empty = _pack(np.empty(0, dtype))
            size = dtype.itemsize * math.prod(shape)
            frame += packer.pack(name) + packer.pack([kind, empty | {b"shape": shape}])
            frame = frame.removesuffix(_bin_header(0)) + _bin_header(size)
            self._places.append((frame, self.size, (name, dtype, shape)))
            self.size, frame = self.size + len(frame) + size, b""

    def write(self, parts: Sequence[Mapping[str, Any]]) -> list[Any]:
        buffers: list[Any] = []
        for frame, _, (name, _, _) in self._places:
            buffers += [frame, *[np.ascontiguousarray(part[name]) for part in parts]]
        return buffers

    def read(self, data: bytes | memoryview) -> dict[str, Array] | None:
        """Returns None if the data has this layout's size, but other frames."""
        tensors: dict[str, Array] = {}
        for frame, at, (name, dtype, shape) in self._places:
            if data[at : at + len(frame)] != frame:
                return None
            tensors[name] = np.ndarray(shape, dtype, data, at + len(frame))
        return tensors


_layouts_by_size: dict[int, _Layout] = {}


def _layout_of(parts: Sequence[Mapping[str, Any]]) -> _Layout | None:
    """Returns the joined parts' byte layout, or None if they hold text, BF16, ragged rows or a scalar."""
    forms: list[_Form] = []
    for name, first in parts[0].items():
        if isinstance(first, list):
            return None
        joined = len(parts) > 1 and (sum(len(part[name]) for part in parts), *first.shape[1:])
        forms.append((name, first.dtype, joined or first.shape))
    return _cached_layout(*forms)


@lru_cache(maxsize=_MOST_LAYOUTS)
def _cached_layout(*forms: _Form) -> _Layout | None:
    is_plain = all(shape and dtype.str in PLAIN_TYPES for _, dtype, shape in forms)
    return _Layout(forms) if forms and is_plain else None


def _bin_header(size: int) -> bytes:
    """Returns what msgpack writes before `size` bytes of binary data."""
    marker, width = (b"\xc4", 1) if size < 1 << 8 else (b"\xc5", 2) if size < 1 << 16 else (b"\xc6", 4)
    return marker + size.to_bytes(width)
