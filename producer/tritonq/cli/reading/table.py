"""Reads CSV and TSV files, choosing columns by name."""

import csv
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tritonq.cli.reading.header import WHOLE_LINE, Header, find_header
from tritonq.cli.reading.numbers import Numbers, is_number, parse
from tritonq.cli.reading.source import Contents, Hints, Target
from tritonq.cli.terminal import counted
from tritonq.core.errors import InvalidInput

_Rows = dict[int, list[str]]
"""Each row's cells, by the line on which it begins."""
_TOTAL = re.compile(r"\s*((grand )?totals?|sum|summe|gesamt|totale|totaal|somme|suma)\W*", re.IGNORECASE)


def read_table(lines: list[str], targets: Sequence[Target], hints: Hints) -> Contents:
    csv.field_size_limit(2**31 - 1)
    header = find_header(lines, targets, hints)
    notes = []
    if any(line.strip() for line in lines[: max(0, header.line - 1)]):
        notes.append(f"line {header.line} is the header, and what stands above it is left out")
    rows = _rows(lines, header, notes)
    if _ends_in_totals(list(rows.values())):
        notes.append(f"line {rows.popitem()[0]} holds totals, and is left out")
    for target, columns in header.choice.items():
        if header.line and len(columns) > 1 and not hints.columns:
            order = ", ".join(header.names[at] for at in columns)
            notes.append(f"input {target.name!r} takes the columns in the file's order: {order:.200}")

    numeric = {target: at for target, at in header.choice.items() if _holds_numbers(target, at, rows)}
    cells = ((line, row[at]) for line, row in rows.items() for each in numeric.values() for at in each)
    numbers = Numbers(cells, hints.decimal, semicolons=header.delimiter == ";")

    def value(target: Target, line: int, row: list[str]) -> Any:
        columns = header.choice[target]
        if target not in numeric:
            return target.shaped([row[at] for at in columns])
        if len(columns) == 1 and row[columns[0]].startswith("["):
            return _list_in(row[columns[0]], line)
        return target.shaped(
            [numbers.read(row[at], target.datatype, line, header.names[at]) for at in columns]
        )

    inputs = {target.name: [value(target, *each) for each in rows.items()] for target in header.choice}
    return Contents(inputs, list(rows), notes)


def _rows(lines: list[str], header: Header, notes: list[str]) -> _Rows:
    width = len(header.names)
    needed = 1 + max(at for at, name in enumerate(header.names) if name.strip())
    # If the header has spaces after its delimiters, such spaces in the rows are padding too.
    padded = header.line > 0 and f"{header.delimiter} " in lines[header.line - 1]
    rows: _Rows = {}
    repeats = 0
    for line, cells in _records(lines, header, padded):
        if not any(cell.strip() for cell in cells):
            continue
        if width > 1 and header.line and cells == header.names:
            repeats += 1
        elif len(cells) < needed or any(cell.strip() for cell in cells[width:]):
            raise InvalidInput(
                f"line {line} has {counted(len(cells), 'cell')}, but the table has {needed}: "
                f"put quotes around a cell that holds {header.delimiter!r} or a line break, and remove lines "
                "that are not rows"
            )
        else:
            rows[line] = [cell.strip() for cell in cells] if padded else cells
    if repeats:
        notes.append(f"left out {counted(repeats, 'repeat')} of the header")
    return rows


def _records(lines: list[str], header: Header, padded: bool) -> Iterator[tuple[int, list[str]]]:
    at = header.line
    while at < len(lines):
        rest = (lines[number] + "\n" for number in range(at, len(lines)))
        reader = csv.reader(rest, delimiter=header.delimiter, skipinitialspace=padded, strict=True)
        start = at
        try:
            for cells in reader:
                yield at + 1, cells
                at = start + reader.line_num
        except csv.Error:
            # Programs write TSV and single columns without quoting, so there a quote may be only text.
            if header.delimiter not in ("\t", WHOLE_LINE):
                raise InvalidInput(
                    f'line {at + 1} has a quote that is not closed where its cell ends: write a " within a '
                    'quoted cell as ""'
                ) from None
            yield at + 1, lines[at].split(header.delimiter)
            at += 1


def _ends_in_totals(rows: list[list[str]]) -> bool:
    """Whether the last row holds totals. A label like Total could be data, so a column must also add up."""
    if len(rows) < 3 or not any(map(_TOTAL.fullmatch, rows[-1])):
        return False
    for column in zip(*rows, strict=False):
        for mark in ".,":
            *parts, total = (parse(cell, mark) for cell in column)
            if total and math.isclose(total, math.fsum(filter(None, parts)), rel_tol=1e-6):
                return True
    return False


def _holds_numbers(target: Target, columns: list[int], rows: _Rows) -> bool:
    """Whether the columns are numeric. If the model is unknown, the first row decides for all the others."""
    if target.datatype is not None:
        return target.numeric
    return all(is_number(row[at]) for row in list(rows.values())[:1] for at in columns)


def _list_in(cell: str, line: int) -> Any:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        raise InvalidInput(f"line {line}: {cell[:60]!r} is not a list such as [1.5, 2]") from None
