"""Reads JSON Lines. Each line is an object with a key for each input, or a row of the only input."""

import base64
import json
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from tritonq.cli.reading.names import choose, target_for_unnamed
from tritonq.cli.reading.source import Contents, Hints, Target
from tritonq.core.errors import InvalidInput

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def read_json_lines(lines: list[str], targets: Sequence[Target], hints: Hints) -> Contents:
    choice_for = cache(lambda keys: choose(keys, targets, hints, "key"))
    inputs: dict[str, list[Any]] = {}
    numbers: list[int] = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            value = _parse(line)
            if isinstance(value, dict):
                values = list(value.values())
                picked = {each: [values[at] for at in ats] for each, ats in choice_for(tuple(value)).items()}
            else:
                picked = {target_for_unnamed(targets, hints, "a line that is no object"): [value]}
            row = {target.name: _row(target, values) for target, values in picked.items()}
            if numbers and row.keys() != inputs.keys():
                raise InvalidInput(
                    f"it gives the inputs {sorted(row)}, but line {numbers[0]} gives {sorted(inputs)}: "
                    "all rows need the same"
                )
        except InvalidInput as error:
            raise InvalidInput(f"line {number}: {error}") from None
        except RecursionError:
            raise InvalidInput(f"line {number}: it is nested too deep") from None
        for name, value in row.items():
            inputs.setdefault(name, []).append(value)
        numbers.append(number)
    return Contents(inputs, numbers)


def _parse(line: str) -> Any:
    try:
        return _DECODER.decode(line)
    except json.JSONDecodeError as error:
        remedy = ", which `jq -c '.[]'` makes of an array" if line.strip() in ("[", "[{") else ""
        raise InvalidInput(
            f"not JSON at character {error.colno} ({error.msg}): JSON Lines has one whole value on each "
            f"line{remedy}"
        ) from None
    except ValueError as error:
        raise InvalidInput(str(error)) from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | bytes:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("an object has the same key twice: keep one")
    if value.keys() == {"b64"} and isinstance(value["b64"], str):
        return base64.b64decode(value["b64"], validate=True)
    return value


def _float(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise ValueError(f"{digits[:40]} is too large for any type")
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float)


def _row(target: Target, values: list[Any]) -> Any:
    values = _checked(values, target)
    return values[0] if len(values) == 1 and isinstance(values[0], list) else target.shaped(values)


def _checked(value: Any, target: Target) -> Any:
    if isinstance(value, list):
        return [_checked(each, target) for each in value]
    if value is None:
        raise InvalidInput(f"null is no value for {_name(target)}: fill it in, or remove the line")
    if isinstance(value, dict):
        raise InvalidInput(
            "an object stands where a value should: put each row's object on a line of its own"
        )
    if target.numeric and isinstance(value, str | bytes):
        if value not in _NOT_FINITE:
            raise InvalidInput(f"{value[:60]!r} is text, but {_name(target)} takes unquoted numbers")
        return float(value)
    return value


def _name(target: Target) -> str:
    return f"input {target.name!r}" if target.name else "the input"
