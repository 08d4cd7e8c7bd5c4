"""Text for people. What came from a file, a user or a model cannot steer the terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from tritonq.core.text import one_line


def plain(text: str) -> str:
    """Control characters are spelled out, and further lines are indented."""
    return "\n    ".join(map(one_line, text.split("\n")))


def say(message: str) -> None:
    """To standard error, since standard output is for data."""
    print(f"tritonq: {plain(message)}", file=sys.stderr, flush=True)


def print_lines(lines: Iterable[str]) -> None:
    """To standard output, whatever its encoding can hold."""
    encoding = sys.stdout.encoding
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
