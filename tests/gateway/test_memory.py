"""Large bodies and results pass through in bounded memory."""

import json
import tracemalloc
import zlib
from contextlib import closing

import numpy as np
import pytest

from tests.gateway.wire import JSON_LENGTH, request
from tritonq.core.codec import OutputItem, Piece
from tritonq.core.record import JobRecord
from tritonq.gateway.body import Body, split
from tritonq.gateway.content import in_blocks
from tritonq.gateway.errors import HttpError
from tritonq.gateway.inputs import job_inputs
from tritonq.gateway.result import ResultWriter, Wanted
from tritonq.gateway.schema import parse
from tritonq.gateway.settings import GatewaySettings

MIB = 1 << 20
BLOCK = np.ones((256, 1024), np.float32)
BLOCKS = 48


@pytest.fixture
def peak_mib():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1] / MIB
    tracemalloc.stop()


def feed(body, chunks):
    for chunk in chunks:
        body.add(chunk)
        while body.needs_flush(at_end=True):
            body.flush()


def test_a_binary_body_becomes_an_array_without_a_copy(peak_mib):
    tensor = {"name": "X", "datatype": "FP32", "shape": [256 * BLOCKS, 1024]}
    head = json.dumps(request(tensor | {"parameters": {"binary_data_size": BLOCKS * MIB}})).encode()
    with closing(Body({JSON_LENGTH: str(len(head))}, GatewaySettings())) as body:
        feed(body, [head, *[BLOCK.tobytes()] * BLOCKS])
        text, binary = split(body.contents(), body.json_size)
        assert job_inputs(parse(text), text, binary)["X"][-1].sum() == 1024
    assert peak_mib() < 8


def test_a_compression_bomb_is_stopped_at_the_limit(peak_mib):
    compressor = zlib.compressobj(1)
    bomb = b"".join(map(compressor.compress, [b" " * MIB] * 100))
    with closing(Body({"Content-Encoding": "deflate"}, GatewaySettings(max_json_bytes=10 * MIB))) as body:
        with pytest.raises(HttpError, match="max_json_bytes"):
            feed(body, [bomb])
        assert body.size <= 10 * MIB
    assert peak_mib() < 24


@pytest.mark.parametrize("binary", [False, True])
def test_a_result_is_never_whole_in_memory(peak_mib, binary):
    record = JobRecord(id="a", model="m", rows=256 * BLOCKS)
    writer = ResultWriter(record, Wanted(binary=binary))
    for start in range(0, record.rows, 256):
        writer.add(OutputItem(start, start + 256, Piece({"Y": BLOCK})))
    body = writer.finish(record).body
    assert sum(map(len, in_blocks(body.chunks))) == len(body) > BLOCKS * MIB
    assert peak_mib() < 24
