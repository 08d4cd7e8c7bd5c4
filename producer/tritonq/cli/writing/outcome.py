"""An ended job's output, in one form for all kinds of model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tritonq.core.errors import InvalidInput
from tritonq.core.results import Part, Result
from tritonq.core.tensors import Array
from tritonq.core.text import did_you_mean

_UNFINISHED = "the row is not done"


@dataclass(frozen=True)
class Span:
    """Rows `start` to `stop`. Spans come in row order, and leave no row out."""

    start: int
    stop: int
    errors: Mapping[int, str]
    outputs: Mapping[str, Any] = field(default_factory=dict)
    responses: Sequence[Mapping[str, Array]] | None = None
    """A decoupled model's, in place of `outputs`."""
    whole: bool = False
    """Axis 0 of the outputs is not rows."""


@dataclass
class Outcome:
    spans: Iterable[Span]
    rows: int
    lines: Array | None


def from_parts(parts: Iterable[Part], *, decoupled: bool, fixed: bool) -> Iterator[Span]:
    """`fixed` says that the model declares a size for axis 0 of an output."""
    if decoupled:
        return _by_row(parts)
    return (_span(part.start, part.stop, part.errors, part.outputs, fixed) for part in parts)


def from_result(result: Result, *, fixed: bool) -> Iterator[Span]:
    """For a partial result, whose unfinished rows count as failed."""
    errors = {row: result.errors.get(row, _UNFINISHED) for row in (~result.valid).nonzero()[0].tolist()}
    if result.responses is None:
        yield _span(0, len(result.valid), errors, result, fixed)
        return
    rows = len(result.valid) // len(result.responses)
    for row, responses in enumerate(result.responses):
        yield Span(row, row + rows, {row: errors[row]} if row in errors else {}, responses=responses)


def only(spans: Iterable[Span], names: Sequence[str]) -> Iterator[Span]:
    def kept(outputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: outputs[name] for name in names if name in outputs}

    seen: set[str] = set()
    for span in spans:
        seen.update(span.outputs, *span.responses or ())
        if span.outputs:
            _check_known(names, seen)
        responses = None if span.responses is None else [kept(each) for each in span.responses]
        yield Span(span.start, span.stop, span.errors, kept(span.outputs), responses, span.whole)
    if seen:
        _check_known(names, seen)


def _check_known(names: Sequence[str], known: set[str]) -> None:
    for name in set(names) - known:
        raise InvalidInput(f"--only: no output {name!r}{did_you_mean(name, known)} among {sorted(known)}")


def _span(start: int, stop: int, errors: Mapping[int, str], outputs: Mapping[str, Any], fixed: bool) -> Span:
    shapes = (value.shape[:1] for value in outputs.values() if not isinstance(value, list))
    whole = fixed or any(shape != (stop - start,) for shape in shapes)
    return Span(start, stop, errors, outputs, whole=whole and not errors)


def _by_row(parts: Iterable[Part]) -> Iterator[Span]:
    """Rows answer side by side, so each is held until those before it are complete."""
    attempts: dict[int, tuple[int, list[Mapping[str, Array]]]] = {}
    complete: dict[int, Span] = {}
    next_row = 0
    for part in parts:
        if attempts.get(part.start, (None,))[0] != part.attempt:
            attempts[part.start] = (part.attempt, [])
        if part.outputs:
            attempts[part.start][1].append(part.outputs)
        if part.final:
            complete[part.start] = Span(
                part.start, part.stop, part.errors, responses=attempts.pop(part.start)[1]
            )
        while span := complete.pop(next_row, None):
            yield span
            next_row = span.stop
