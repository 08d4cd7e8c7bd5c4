"""Prints messages, escaping control characters so that text from a file or a model is safe to show."""

import sys
from collections.abc import Iterable

from tritonq.core.text import one_line


def plain(text: str) -> str:
    """Returns the text with control characters escaped, and with every line after the first indented."""
    return "\n    ".join(map(one_line, text.split("\n")))


def say(message: str) -> None:
    """Prints to standard error, since standard output is for data."""
    print(f"tritonq: {plain(message)}", file=sys.stderr, flush=True)


def print_lines(lines: Iterable[str]) -> None:
    """Prints to standard output, escaping the characters that its encoding lacks."""
    encoding = sys.stdout.encoding
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
