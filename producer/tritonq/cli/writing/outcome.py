"""An ended job's output, in one form for all kinds of model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tritonq.client.assembler import Responses
from tritonq.core.errors import InvalidInput
from tritonq.core.results import Part, Result
from tritonq.core.tensors import Array
from tritonq.core.text import did_you_mean

_UNFINISHED = "the row is not done"


@dataclass(frozen=True)
class RowGroup:
    """Rows `start` to `stop`. Groups come in row order, and leave no row out."""

    start: int
    stop: int
    errors: Mapping[int, str]
    outputs: Mapping[str, Any] = field(default_factory=dict)
    responses: Sequence[Mapping[str, Array]] | None = None
    """The responses of a decoupled model, in place of `outputs`."""
    whole: bool = False
    """Axis 0 of the outputs is not rows."""


@dataclass
class Outcome:
    groups: Iterable[RowGroup]
    rows: int
    lines: Array | None


def from_parts(parts: Iterable[Part], *, decoupled: bool, fixed: bool) -> Iterator[RowGroup]:
    """`fixed` says that the model took its input whole, and declares a size for axis 0 of an output."""
    if decoupled:
        return _by_row(parts)
    return (_group(part.start, part.stop, part.errors, part.outputs, fixed) for part in parts)


def from_result(result: Result, *, fixed: bool) -> Iterator[RowGroup]:
    """Yields a partial result, whose unfinished rows count as failed."""
    errors = {row: result.errors.get(row, _UNFINISHED) for row in (~result.valid).nonzero()[0].tolist()}
    if result.responses is None:
        yield _group(0, len(result.valid), errors, result, fixed)
        return
    rows = len(result.valid) // len(result.responses)
    for row, responses in enumerate(result.responses):
        yield RowGroup(row, row + rows, {row: errors[row]} if row in errors else {}, responses=responses)


def only(groups: Iterable[RowGroup], names: Sequence[str]) -> Iterator[RowGroup]:
    def kept(outputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: outputs[name] for name in names if name in outputs}

    seen: set[str] = set()
    for group in groups:
        seen.update(group.outputs, *group.responses or ())
        if group.outputs:
            _check_known(names, seen)
        responses = None if group.responses is None else [kept(each) for each in group.responses]
        yield RowGroup(group.start, group.stop, group.errors, kept(group.outputs), responses, group.whole)
    if seen:
        _check_known(names, seen)


def _check_known(names: Sequence[str], known: set[str]) -> None:
    for name in set(names) - known:
        raise InvalidInput(f"--only: no output {name!r}{did_you_mean(name, known)} among {sorted(known)}")


def _group(
    start: int, stop: int, errors: Mapping[int, str], outputs: Mapping[str, Any], fixed: bool
) -> RowGroup:
    shapes = (value.shape[:1] for value in outputs.values() if not isinstance(value, list))
    whole = fixed or any(shape != (stop - start,) for shape in shapes)
    return RowGroup(start, stop, errors, outputs, whole=whole and not errors)


def _by_row(parts: Iterable[Part]) -> Iterator[RowGroup]:
    """Responses to different rows are interleaved, so a row is held until those before it are complete."""
    responses, next_row = Responses(), 0
    complete: dict[int, RowGroup] = {}
    for part in parts:
        responses.add(part)
        if part.final:
            own = responses.pop(part.start)
            complete[part.start] = RowGroup(part.start, part.stop, part.errors, responses=own)
        while group := complete.pop(next_row, None):
            yield group
            next_row = group.stop
