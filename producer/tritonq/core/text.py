"""Text for messages."""

import difflib
from collections.abc import Iterable


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a clause that suggests the closest known names, or an empty string."""
    by_lower_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case)
    return f" (did you mean {' or '.join(repr(by_lower_case[each]) for each in close)}?)" if close else ""


def one_line(text: str) -> str:
    """Spells out escape codes and line breaks, so that the text cannot control a terminal or fake a line."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
