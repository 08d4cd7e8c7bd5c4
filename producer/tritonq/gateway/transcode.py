"""Rewrites a request with much JSON as one with binary tensors, in a process of its own.

A JSON parser holds the interpreter's lock from start to end, and leaves many times the text's size in
objects. In the gateway's process that would stop every other request.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile

from tritonq.core.tensors import to_raw
from tritonq.gateway import values
from tritonq.gateway.body import count_values, mapped, split
from tritonq.gateway.errors import Refusal, too_large
from tritonq.gateway.inputs import flat_arrays
from tritonq.gateway.schema import InputParameters, parse

MANY_VALUES = 500_000
"""Parsing fewer takes tens of milliseconds, far less than starting a process."""
_MOST_OTHER_VALUES = 4_000_000
_REFUSED = 3


def transcode(contents: memoryview, json_size: int | None) -> tuple[bytes, memoryview]:
    """As `split`, with every tensor in the binary part."""
    command = [sys.executable, "-P", "-m", __name__, json.dumps(json_size)]
    with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as target:
        source.write(contents)
        source.flush()
        code = subprocess.run(command, stdin=source, stdout=target, check=False).returncode
        target.seek(0)
        if code == _REFUSED:
            raise Refusal(*json.load(target))
        if code != 0:
            raise Refusal(
                "overloaded", "the gateway lacks the memory or disk for this JSON: send binary tensors"
            )
        text = target.readline()
        return text, mapped(target)[len(text) :]


def _rewrite(text: bytes, binary: memoryview) -> list[bytes]:
    request, tensors = parse(text), []
    for tensor, flat in flat_arrays(request, text, binary):
        tensors.append(to_raw(flat))
        tensor.data, tensor.parameters = None, InputParameters(binary_data_size=len(tensors[-1]))
    head = values.dumps(request.model_dump())
    if count_values(head) > _MOST_OTHER_VALUES:
        raise too_large("the number of JSON values outside `data`", _MOST_OTHER_VALUES, "split the job")
    return [head, b"\n", *tensors]


if __name__ == "__main__":
    try:
        sys.stdout.buffer.writelines(_rewrite(*split(mapped(sys.stdin.buffer), json.loads(sys.argv[1]))))
    except Refusal as refusal:
        json.dump([refusal.code, str(refusal)], sys.stdout)
        sys.exit(_REFUSED)
