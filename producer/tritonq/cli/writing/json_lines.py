"""JSON Lines: an object a row, with the gateway's forms for bytes and for what is not finite."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from tritonq.cli.writing.outcome import Outcome, RowGroup
from tritonq.core.tensors import Array, is_float, json_form

# ASCII only, so that no output can steer a terminal or break a line for a careless reader.
_encode = json.JSONEncoder(allow_nan=False).encode


def write_json_lines(file: BinaryIO, outcome: Outcome) -> None:
    for group in outcome.groups:
        for row, fields in _records(group):
            line = {} if outcome.lines is None else {"line": int(outcome.lines[row])}
            file.write(_encode({"row": row, **line, **fields}).encode() + b"\n")


def _records(group: RowGroup) -> Iterator[tuple[int, dict[str, Any]]]:
    rows = group.stop - group.start
    if group.responses is not None:
        fields: dict[str, Any] = {"rows": rows} if rows > 1 else {}
        fields["responses"] = [_plain_outputs(each) for each in group.responses]
        yield group.start, fields | ({"error": group.errors[group.start]} if group.errors else {})
    elif group.whole:
        yield group.start, {"rows": rows, "outputs": _plain_outputs(group.outputs)}
    else:
        for offset, row in enumerate(range(group.start, group.stop)):
            if row in group.errors:
                yield row, {"error": group.errors[row]}
            else:
                own = {name: column[offset] for name, column in group.outputs.items()}
                yield row, {"outputs": _plain_outputs(own)}


def _plain_outputs(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _plain(value) for name, value in outputs.items()}


def _plain(value: Array | bytes) -> Any:
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    if array.dtype.hasobject or (is_float(array.dtype) and not np.isfinite(array).all()):
        return _spelled(array.tolist())
    return array.tolist()


def _spelled(value: Any) -> Any:
    if isinstance(value, list):
        return [_spelled(each) for each in value]
    if isinstance(value, bytes):
        return json_form(value)
    return value if math.isfinite(value) else json.dumps(value)
