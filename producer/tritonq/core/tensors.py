"""Triton's tensor types, as NumPy arrays."""

import base64
import struct
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Column = Array | list[Array]
"""One tensor of a job: an array whose axis 0 is rows, or an array for each row where their shapes differ."""

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": BFLOAT16,
    "BYTES": np.dtype(object),
}
"""The types by Triton's names for them. A BYTES tensor is an object array that holds only `bytes`."""
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
PLAIN_TYPES = {dtype.str for dtype in DTYPES.values() if dtype.kind in "biuf"}
"""NumPy's own numbers, in the byte order that Triton and the store use."""
_LENGTH = struct.Struct("<I")


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def bytes_array(values: list[bytes], shape: tuple[int, ...]) -> Array:
    array = np.empty(len(values), dtype=object)
    array[:] = values
    return array.reshape(shape)


def to_raw(array: Array) -> bytes:
    """Returns Triton's binary form of a tensor, in which each BYTES element follows its four-byte length."""
    if array.dtype.hasobject:
        return b"".join([_LENGTH.pack(len(value)) + value for value in array.ravel()])
    return array.tobytes()


def from_raw(data: bytes | memoryview, dtype: np.dtype[Any], count: int) -> Array | None:
    """Reverses `to_raw` into a flat array, or returns None unless `data` holds exactly `count` elements."""
    if not dtype.hasobject:
        return np.frombuffer(data, dtype) if len(data) == count * dtype.itemsize else None
    values: list[bytes] = []
    at = 0
    while len(values) < count and at + _LENGTH.size <= len(data):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        values.append(bytes(data[start:at]))
    return bytes_array(values, (count,)) if len(values) == count and at == len(data) else None


def json_form(value: bytes) -> str | dict[str, str]:
    """Returns a BYTES element as a string if it is UTF-8, and otherwise in base64."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(value).decode()}


def filled(rows: int, like: Array) -> Array:
    """Returns rows that stand in for missing ones: NaN, 0, False or empty bytes."""
    filler = np.nan if is_float(like.dtype) else b"" if like.dtype.hasobject else 0
    return np.full((rows, *like.shape[1:]), filler, dtype=like.dtype)


def size_of(array: Array) -> int:
    """Returns its bytes on the wire, where each BYTES element has a four-byte length."""
    return sum(map(len, array.ravel())) + 4 * array.size if array.dtype.hasobject else array.nbytes


def total_size(tensors: Mapping[str, Array]) -> int:
    return sum(map(size_of, tensors.values()))


def row_sizes(column: Column) -> Array:
    if isinstance(column, list):
        return np.fromiter(map(size_of, column), np.int64, len(column))
    if column.dtype.hasobject and column.size:
        lengths = np.fromiter(map(len, column.ravel()), np.int64, column.size) + 4
        sizes: Array = lengths.reshape(len(column), -1).sum(axis=1)
        return sizes
    return np.full(len(column), column[:1].nbytes)
