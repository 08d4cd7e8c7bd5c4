"""Reads the tables and columns of pandas, Polars and Arrow, without importing any of them."""

import sys
from typing import Any

import numpy as np

_TABLES = {"pandas": ("DataFrame",), "polars": ("DataFrame",), "pyarrow": ("Table", "RecordBatch")}
_SERIES = {"pandas": ("Series",), "polars": ("Series",), "pyarrow": ("Array", "ChunkedArray")}


class NullValue(Exception):
    def __init__(self, row: int) -> None:
        self.row = row


def table_columns(value: object) -> list[tuple[Any, Any]] | None:
    """Returns a table's columns with their names, or None if the value is not a table."""
    table: Any = value
    match _library(value, _TABLES):
        case "pandas":
            return list(table.items())
        case "polars":
            return [(series.name, series) for series in table.get_columns()]
        case "pyarrow":
            return list(zip(table.schema.names, table.columns, strict=True))
    return None


def from_series(value: Any) -> Any:
    """Returns a table's column as an array or a list of rows, and any other value as it is.

    Raises `NullValue` for the first null, which NumPy would silently turn into NaN.
    """
    if not (library := _library(value, _SERIES)):
        return value
    # pandas cannot mark a null in a column of NumPy's floats. There NaN is a value, which some models take.
    if not (isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype.kind == "f"):
        nulls = np.asarray(value.isna() if library == "pandas" else value.is_null())
        if nulls.any():
            raise NullValue(int(nulls.argmax()))
    array = value.to_numpy(zero_copy_only=False) if library == "pyarrow" else value.to_numpy()
    if (array.ndim > 1 or array.dtype.hasobject) and _may_hold_null(array):
        for row, item in enumerate(value.to_pylist() if library == "pyarrow" else value.to_list()):
            if _holds_null(item):
                raise NullValue(row)
    # Rows that are arrays keep their type in a list.
    return list(array) if array.dtype.hasobject else array


def _library(value: object, classes: dict[str, Any]) -> str | None:
    if type(value) not in (np.ndarray, list, dict):
        for library, names in classes.items():
            if isinstance(value, tuple(getattr(sys.modules.get(library), name, ()) for name in names)):
                return library
    return None


def _may_hold_null(value: Any) -> bool:
    """A null inside a list has become NaN or None. This finds those much faster than `_holds_null` would."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.dtype.kind == "f" and bool(np.isnan(value).any())
    if isinstance(value, np.ndarray | list):
        return any(map(_may_hold_null, value))
    return value is None


def _holds_null(value: Any) -> bool:
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        return any(map(_holds_null, value))
    return value is None
