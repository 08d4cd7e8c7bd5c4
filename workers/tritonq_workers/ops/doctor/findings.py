"""What a check has to say."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "problem"]
    """A problem keeps jobs from running now. A warning may lose or delay them later."""
    message: str
    fix: str | None = None


def ok(message: str) -> Finding:
    return Finding("ok", message)


def warning(message: str, fix: str) -> Finding:
    return Finding("warning", message, fix)


def problem(message: str, fix: str | None = None) -> Finding:
    return Finding("problem", message, fix)
