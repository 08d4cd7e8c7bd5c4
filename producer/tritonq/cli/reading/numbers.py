"""Parses numbers as spreadsheets write them. A file must use one decimal mark throughout."""

import math
import re
from collections.abc import Iterable

from tritonq.core.errors import InvalidInput

Number = int | float
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)", re.ASCII | re.IGNORECASE)
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other} '])\d{{3}}(\1\d{{3}})*([{mark}]\d*)?", re.ASCII)
    for mark, other in (".,", ",.")
}
_TYPOGRAPHY = str.maketrans("\N{MINUS SIGN}\xa0\u202f\u2009\u2019", "-   '")
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_NAMES = {".": "point", ",": "comma"}


def parse(cell: str, mark: str) -> Number | None:
    """Returns the cell's number when read with this decimal mark, or None if it is not a number."""
    if not (mark == "." and _PLAIN.fullmatch(cell)):
        cell = cell.translate(_TYPOGRAPHY).strip()
        if grouped := _GROUPED[mark].fullmatch(cell):
            cell = cell.replace(grouped[1], "")
        if (mark == "," and "." in cell) or not _PLAIN.fullmatch(cell := cell.replace(mark, ".")):
            return None
    number = float(cell)
    if math.isinf(number) and cell[-1] not in "fFyY":
        return None
    return int(cell) if cell.lstrip("+-").isdecimal() else number


def is_number(cell: str) -> bool:
    return parse(cell, ".") is not None or parse(cell, ",") is not None


class Numbers:
    """Reads the numeric cells of one file.

    The first of `cells` (line, text) with only one reading, such as 1,5 or 0.25, decides the decimal mark.
    If there is none, 1,234 is refused as ambiguous, and so is 1.234 in a file that uses `semicolons`.
    """

    def __init__(self, cells: Iterable[tuple[int, str]], given: str | None, *, semicolons: bool) -> None:
        self._mark, self._why = given or ".", f"--decimal says {given!r}"
        if given:
            return
        ambiguous = None
        for line, cell in cells:
            if "," not in cell and "." not in cell:
                continue
            marks = [mark for mark in ".," if parse(cell, mark) is not None]
            if len(marks) == 1:
                self._mark, self._why = marks[0], f"line {line} has a decimal {_NAMES[marks[0]]} ({cell!r})"
                return
            if marks and (semicolons or "," in cell):
                ambiguous = ambiguous or (line, cell)
        if ambiguous:
            line, cell = ambiguous
            raise InvalidInput(
                f"line {line}: {cell!r} may be {parse(cell, '.')} or {parse(cell, ',')}: "
                "name the decimal mark with --decimal . or --decimal ,"
            )

    def read(self, cell: str, datatype: str | None, line: int, column: str | None = None) -> Number:
        if (number := parse(cell, self._mark)) is not None:
            return number
        word = cell.strip().lower()
        if datatype == "BOOL" and word in _TRUTHS:
            return _TRUTHS[word]
        if not word:
            problem = "it is empty: fill it in, or remove the line"
        elif is_number(cell):
            problem = f"{cell!r} has another decimal mark, since {self._why}: use one mark throughout"
        else:
            problem = f"{cell[:60]!r} is not {'true or false' if datatype == 'BOOL' else 'a plain number'}"
        raise InvalidInput(f"line {line}{f', column {column!r}' if column else ''}: {problem}")
