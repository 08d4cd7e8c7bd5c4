"""Text for messages."""

import difflib
from collections.abc import Iterable, Mapping


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a clause that suggests the closest known names, or an empty string."""
    by_lower_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case)
    return f" (did you mean {' or '.join(repr(by_lower_case[each]) for each in close)}?)" if close else ""


def uneven_rows(lengths: Mapping[str, int]) -> str:
    """Returns a clause that gives each input's row count, and the remedy for an input of one row."""
    counts = ", ".join(f"{name!r} has {rows}" for name, rows in sorted(lengths.items()))
    single = ", ".join(f"{name!r}: value" for name, rows in sorted(lengths.items()) if rows == 1)
    return counts + (f": to give one value to every row, pass shared={{{single}}}" if single else "")


def one_line(text: str) -> str:
    """Spells out escape codes and line breaks, so that the text cannot control a terminal or fake a line."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
