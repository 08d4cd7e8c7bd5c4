"""Turns what users pass as `inputs` into columns, without changing a value."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tritonq.client.tables import NullValue, from_series, table_columns
from tritonq.core.codec import UNNAMED
from tritonq.core.errors import InvalidInput
from tritonq.core.tensors import DATATYPES, Array, Column, bytes_array

_TEXT = (str, bytes, bytearray)
_NUMBER = (int, float, np.number, np.bool_)
_EXACT_IN_FLOAT = 2**53
_DEEPEST = 32


class _BadValue(Exception):
    """Why a value cannot be sent."""


class _Uneven(_BadValue):
    pass


class Matrix(dict[str, Column]):
    """A table's columns, in its order, where all have one number a row or all have one text."""


def to_columns(inputs: object, max_tensors: float = np.inf) -> dict[str, Column]:
    """A table is one bare tensor if its columns cannot be inputs, for their names or their number."""
    table = table_columns(inputs)
    if table and len(table) <= max_tensors and all(_is_name(name) for name, _ in table):
        return _from_table(table)
    if isinstance(inputs, _TEXT):
        raise InvalidInput("inputs is a bare string: for one row of text, pass a list that holds it")
    if not isinstance(inputs, Mapping):
        if not (isinstance(inputs, list | tuple) or hasattr(inputs, "__array__")):
            raise InvalidInput(
                f"inputs is a {type(inputs).__name__}: pass a list, an array, or a dict of them by input name"
            )
        return {UNNAMED: _column(UNNAMED, inputs)}
    if not inputs:
        raise InvalidInput("inputs is empty: name at least one of the model's inputs")
    for name in inputs:
        if not _is_name(name):
            raise InvalidInput(f"an input's name must be printable text of 1 to 256 characters: {name!r:.80}")
    return {name: _column(name, inputs[name]) for name in sorted(inputs)}


def to_shared(shared: Mapping[str, Any]) -> dict[str, Array]:
    """Returns each shared input as an array of one row."""
    rows = {}
    for name in sorted(shared):
        try:
            rows[name] = _array(from_series(shared[name]))[None]
        except _BadValue as problem:
            raise InvalidInput(f"shared input {name!r} {problem}") from None
        except NullValue:
            raise InvalidInput(f"shared input {name!r} holds a null: fill it") from None
    return rows


def describe(name: str) -> str:
    return "the input" if name == UNNAMED else f"input {name!r}"


def _is_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= 256 and name.isprintable()


def _from_table(table: list[tuple[str, Any]]) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for name, series in table:
        if name in columns:
            raise InvalidInput(f"the table has several columns named {name!r}: rename all but one")
        columns[name] = _column(name, series)
    kinds = {
        c.dtype.hasobject if isinstance(c, np.ndarray) and c.ndim == 1 else None for c in columns.values()
    }
    return Matrix(columns) if kinds in ({True}, {False}) else dict(sorted(columns.items()))


def _without_nulls(name: str, value: Any) -> Any:
    where, columns = "", []
    try:
        for label, series in table_columns(value) or ():
            where = f" in column {label!r:.80}"
            columns.append(from_series(series))
        if _common_type_may_round(columns):
            return list(zip(*(column.tolist() for column in columns), strict=True))
        return from_series(value)
    except NullValue as null:
        raise InvalidInput(
            f"{describe(name)}, row {null.row}, holds a null{where}: fill the nulls or drop their rows, or "
            "pass a NumPy array if the model takes NaN",
            row=null.row,
        ) from None


def _common_type_may_round(columns: list[Any]) -> bool:
    """Returns whether a table's columns, as one array, would have large integers turned into floats."""
    if not all(isinstance(column, np.ndarray) and column.dtype.kind in "biuf" for column in columns):
        return False
    integers = [column for column in columns if column.dtype.kind in "iu"]
    is_float = bool(integers) and np.result_type(*{column.dtype for column in columns}).kind == "f"
    return is_float and any(_may_have_rounded(column.astype(np.float64)) for column in integers)


def _column(name: str, value: Any) -> Column:
    if type(value) is not np.ndarray:
        value = _without_nulls(name, value)
    try:
        array = _array(value)
    except _BadValue as problem:
        rows = value if isinstance(value, list | tuple) else _rows_of(value)
        if not rows:
            raise InvalidInput(f"{describe(name)} {problem}") from None
        column = _by_row(name, rows)
        if not isinstance(problem, _Uneven):
            raise InvalidInput(f"{describe(name)} {problem}") from None
        return column
    return array.reshape(1) if array.ndim == 0 else array


def _rows_of(value: Any) -> list[Any]:
    """Returns an array's rows if a single row could be why it was problem, and otherwise none."""
    if not hasattr(value, "__array__"):
        return []
    with contextlib.suppress(Exception):
        array = np.asanyarray(value)
        if array.ndim and (array.dtype.kind in "OUT" or np.ma.is_masked(array)):
            return list(array)
    return []


def _by_row(name: str, rows: list[Any] | tuple[Any, ...]) -> list[Array]:
    """Returns an array for each row. Raises for the first row at fault."""
    column: list[Array] = []
    is_text = None
    for number, row in enumerate(rows):
        try:
            column.append(array := _array(row))
            if array.size:
                is_text = array.dtype.hasobject if is_text is None else is_text
                if is_text != array.dtype.hasobject:
                    raise _BadValue("mixes text and numbers with the rows before it: use one kind")
        except _BadValue as problem:
            raise InvalidInput(f"{describe(name)}, row {number}, {problem}", row=number) from None
    return column


def _array(value: Any) -> Array:
    """Returns an array of one of Triton's types, in any byte order and layout."""
    if type(value) is np.ndarray and value.dtype in DATATYPES and not value.dtype.hasobject:
        return value
    if isinstance(value, (list, tuple, *_TEXT)):
        return _from_nested(value)
    if np.ma.is_masked(value):
        raise _BadValue("has masked values: fill them first")
    if not (hasattr(value, "__array__") or isinstance(value, (*_NUMBER, range, memoryview))):
        raise _BadValue(_not_a_value(value))
    try:
        array = np.asarray(value)
    except Exception as error:
        raise _BadValue(f"cannot be read as an array: {error}") from None
    if array.dtype.kind in "OSUT":
        if not array.size:
            return array.astype(object)
        converted = _from_elements(array.tolist() if array.ndim else [array.item()])
        return converted if array.ndim else converted.reshape(converted.shape[1:])
    if array.dtype not in DATATYPES and array.dtype.newbyteorder() not in DATATYPES:
        raise _BadValue(f"has type {array.dtype}, which Triton lacks: use bools, integers, floats or text")
    return array


def _from_nested(value: Any) -> Array:
    """Lets NumPy read plain numbers, and reads anything that it would change element by element."""
    first = value
    for _ in range(_DEEPEST):
        if isinstance(first, list | tuple) and first:
            first = first[0]
    if not isinstance(first, _TEXT) and not _numpy_would_misread(value):
        with contextlib.suppress(Exception):
            array = np.asarray(value)
            if array.dtype in DATATYPES and not array.dtype.hasobject and not _may_have_rounded(array):
                return array
    return _from_elements(value)


def _numpy_would_misread(value: Any) -> bool:
    return any(isinstance(row, np.ma.MaskedArray | bytearray) for row in value)


def _may_have_rounded(array: Array) -> bool:
    return array.dtype == np.float64 and bool((np.abs(array[np.isfinite(array)]) >= _EXACT_IN_FLOAT).any())


def _from_elements(value: Any) -> Array:
    shape: list[int] = []
    elements = list(_flatten(value, shape, [], 0))
    if elements and all(isinstance(element, _TEXT) for element in elements):
        try:
            encoded = [each.encode() if isinstance(each, str) else bytes(each) for each in elements]
        except UnicodeEncodeError:
            raise _BadValue("holds a lone surrogate, which UTF-8 cannot carry: pass bytes instead") from None
        return bytes_array(encoded, tuple(shape))
    for element in elements:
        if not isinstance(element, int | float):
            mixed = isinstance(element, _TEXT) and any(isinstance(each, int | float) for each in elements)
            if mixed or not isinstance(element, _TEXT):
                raise _BadValue("mixes text and numbers: use one kind" if mixed else _not_a_value(element))
    return _exact_numbers(elements).reshape(shape)


def _flatten(value: Any, shape: list[int], leaf_depth: list[int], depth: int) -> Iterator[Any]:
    """Yields the elements as Python values, and fills in `shape`."""
    if not isinstance(value, _TEXT) and hasattr(value, "__array__"):
        value = _array(value).tolist()
    if not isinstance(value, list | tuple):
        leaf_depth[:] = [depth]
        if depth != len(shape):
            raise _Uneven("is not rectangular: only whole rows may differ in shape")
        yield value
        return
    if depth >= _DEEPEST:
        raise _BadValue(f"is nested more than {_DEEPEST} deep")
    if depth == len(shape) and not leaf_depth:
        shape.append(len(value))
    if depth >= len(shape) or shape[depth] != len(value):
        raise _Uneven("is not rectangular: only whole rows may differ in shape")
    for item in value:
        yield from _flatten(item, shape, leaf_depth, depth + 1)


def _exact_numbers(numbers: list[int | float]) -> Array:
    if numbers and all(isinstance(number, bool) for number in numbers):
        return np.array(numbers)
    integers = [number for number in numbers if isinstance(number, int)]
    with contextlib.suppress(OverflowError):
        if len(integers) < len(numbers) and all(float(integer) == integer for integer in integers):
            return np.array(numbers, np.float64)
    if all(isinstance(number, int) or number.is_integer() for number in numbers):
        whole = [int(number) for number in numbers]
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(whole, default=0) and max(whole, default=0) <= np.iinfo(dtype).max:
                return np.array(whole, dtype)
    raise _BadValue(
        "holds integers that no one 64-bit type keeps exactly: pass an array of the type you mean"
    )


def _not_a_value(value: object) -> str:
    what = "None" if value is None else f"a {type(value).__name__}"
    return f"holds {what}: use numbers, str or bytes"
