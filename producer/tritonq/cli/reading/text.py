"""Reads a plain text file. Each line is one row, of text or of numbers."""

import re
from collections.abc import Sequence

from tritonq.cli.reading.names import target_for_unnamed
from tritonq.cli.reading.numbers import Numbers
from tritonq.cli.reading.source import Contents, Hints, Target
from tritonq.core.errors import InvalidInput


def read_text(lines: list[str], targets: Sequence[Target], hints: Hints) -> Contents:
    target = target_for_unnamed(targets, hints, "a text file")
    numbered = list(enumerate(lines, 1))[hints.header_line :]
    rows = {number: line for number, line in numbered if line.strip()}
    if not target.numeric:
        return Contents({target.name: [target.shaped([text]) for text in rows.values()]}, list(rows))

    rows = {number: line.strip() for number, line in rows.items() if not line.lstrip().startswith("#")}
    separator = re.escape(hints.delimiter) if hints.delimiter else _separator(rows, target, hints.decimal)
    cells = {number: re.split(separator, line) for number, line in rows.items()}
    flat = ((number, cell) for number, row in cells.items() for cell in row)
    numbers = Numbers(flat, hints.decimal, semicolons=separator == ";")
    values = [[numbers.read(cell, target.datatype, number) for cell in row] for number, row in cells.items()]
    return Contents({target.name: [target.shaped(row) for row in values]}, list(rows))


def _separator(rows: dict[int, str], target: Target, decimal: str | None) -> str:
    """Returns a regular expression for the separator between a line's numbers."""
    text = "\n".join(rows.values())
    if ";" in text:
        return ";"
    if target.size == 1:
        return "\n"  # No line contains this, so each line stays one cell.
    if re.search(r",[ \t]", text):
        return r",[ \t]+" if decimal == "," else ","
    if decimal == "," or "," not in text or re.search(r"[ \t]", text):
        return r"[ \t]+"
    if decimal or target.size or "." in text or any(line.count(",") > 1 for line in rows.values()):
        return ","
    number, line = next(row for row in rows.items() if "," in row[1])
    raise InvalidInput(
        f"line {number}: {line[:60]!r} may be two numbers or one: pass --delimiter , or --decimal ,"
    )
