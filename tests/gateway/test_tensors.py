"""Every tensor that Python can submit or read has a form over HTTP."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.wire import WAIT, binary_request, fetch, refusal, request, submit, tensor
from tritonq.core.codec import OutputItem, Piece
from tritonq.core.record import JobRecord
from tritonq.core.tensors import DTYPES
from tritonq.gateway import values
from tritonq.gateway.result import ResultWriter, Wanted
from tritonq.gateway.transcode import MANY_VALUES

NOT_FINITE = ["NaN", "Infinity", "-Infinity"]
EXTREMES = {
    "BOOL": [True, False],
    **{f"INT{bits}": [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1] for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": [0, 2**bits - 1] for bits in (8, 16, 32, 64)},
    "FP16": [65504, -0.5, *NOT_FINITE],
    "BF16": [1.5, *NOT_FINITE],
    "FP32": [0.1, 3.4028235e38, *NOT_FINITE],
    "FP64": [0.1, 5e-324, 1.7976931348623157e308, *NOT_FINITE],
    "BYTES": ["", 'naïve "null" %b\0', {"b64": "/wD+"}],
}


def test_every_datatype_comes_back_as_it_went(http, client):
    job = submit(http, "echo", *(tensor([data], f"IN_{kind}", kind) for kind, data in EXTREMES.items()))
    outputs = http.get(f"{job}/result", headers=WAIT).json()["outputs"]
    assert {each["datatype"]: each["data"] for each in outputs} == EXTREMES

    in_python = client.job(job[-32:]).result()
    assert in_python["OUT_BYTES"][0, 2] == b"\xff\x00\xfe"
    for output in fetch(http, job, binary=True)["outputs"]:
        assert str(output["array"].tolist()) == str(in_python[output["name"]].tolist())


def test_64_bit_integers_can_travel_as_strings(http):
    digits = [str(2**64 - 1), "7"]
    job = submit(http, "echo", tensor([digits], "IN_UINT64", "UINT64"), outputs=["OUT_UINT64"])
    assert fetch(http, job, int64="string")["outputs"][0]["data"] == digits


@pytest.mark.parametrize("binary", [False, True])
def test_rows_of_different_shapes(http, binary):
    job = submit(http, "double", tensor([1, 2, 3, 4, 5, 6], row_shapes=[[3], [1], [2]]))
    (output,) = fetch(http, job, binary)["outputs"]
    assert (output["row_shapes"], output["array"].tolist()) == ([[3], [1], [2]], [2, 4, 6, 8, 10, 12])
    assert fetch(http, job, binary, start=2)["outputs"][0]["array"].tolist() == [[10, 12]]


def test_a_lone_input_needs_no_name(http):
    job = submit(http, "double", {"datatype": "INT8", "shape": [1, 1], "data": [4]})
    assert fetch(http, job)["outputs"][0]["data"] == [8]


def test_a_model_that_takes_its_input_whole_has_no_row_ranges(http):
    job = submit(http, "scale", tensor([[1, 2], [3, 4], [5, 6]]), tensor([10], "BY"))
    assert fetch(http, job)["outputs"][0]["array"].tolist() == [90, 120]
    assert refusal(http.get(f"{job}/result?start=1")) == (400, "invalid_input")


def test_text_that_ran_by_length_comes_back_in_row_order(http):
    texts = ["x" * (row * 7 % 23) for row in range(1200)]
    job = submit(http, "echo", tensor([[text] for text in texts], "IN_BYTES", "BYTES"), outputs=["OUT_BYTES"])
    for start, stop in [(0, 1200), (1020, 1030), (1100, 1150)]:
        assert fetch(http, job, start=start, stop=stop)["outputs"][0]["data"] == texts[start:stop]


def test_a_large_binary_job_and_its_row_ranges(http):
    x = np.random.default_rng(0).random((6000, 512), np.float32)
    job = http.post("/v2/models/double/jobs", **binary_request(x)).headers["Location"]
    assert np.array_equal(fetch(http, job, binary=True)["outputs"][0]["array"], 2 * x)
    for start, stop, binary in [(0, 1, True), (4000, 4700, False), (5990, 10**6, True), (9000, 9000, False)]:
        result = fetch(http, job, binary, start=start, stop=stop)
        assert np.array_equal(result["outputs"][0]["array"], 2 * x[start:stop])
        assert result["parameters"]["stop"] == min(stop, 6000)


def test_a_json_request_too_large_to_parse_in_the_gateways_process(http):
    x = np.arange(MANY_VALUES + 1000).reshape(-1, 1000)
    body = request(tensor(x.tolist()), metadata={"kept": True})
    content = gzip.compress(json.dumps(body).encode(), 1)
    accepted = http.post("/v2/models/double/jobs", content=content, headers={"Content-Encoding": "gzip"})
    assert accepted.json()["metadata"] == {"kept": True}
    assert np.array_equal(fetch(http, accepted.headers["Location"], True)["outputs"][0]["array"], 2 * x)

    body["inputs"][0]["data"][0][5] = None
    refused = http.post("/v2/models/double/jobs", json=body)
    assert refusal(refused) == (400, "invalid_input")
    assert "null as element 5" in refused.json()["error"]


@settings(max_examples=150)
@given(st.sampled_from(sorted(DTYPES.keys() - {"BYTES", "BOOL"})), st.binary(min_size=32, max_size=32))
def test_json_keeps_any_number(datatype, bits):
    array = np.frombuffer(bits, DTYPES[datatype])
    with np.errstate(invalid="ignore"):
        back = values.from_json(json.loads(b"[%b]" % values.to_json(array)), array.dtype, bare_infinity=False)
        assert back[back == back].tobytes() == array[array == array].tobytes()


@settings(max_examples=150)
@given(st.data(), st.lists(st.integers(0, 2), min_size=1, max_size=8))
def test_any_order_of_pieces_with_any_holes_gives_the_rows_in_order(data, widths):
    rows = [np.full(width, row + 1, np.int32) for row, width in enumerate(widths)]
    done = data.draw(st.lists(st.sampled_from(range(len(rows))), unique=True, min_size=1))
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, len(rows))] * 2)))
    record = JobRecord(id="a", model="m", rows=len(rows))
    writer = ResultWriter(record, Wanted(start=start, stop=stop, partial=True))
    for position, row in enumerate(done):
        writer.add(OutputItem(position, position + 1, Piece({"Y": rows[row][None]}, np.array([row]))))

    body = writer.finish(record).body
    text = b"".join(body.chunks)
    assert len(text) == len(body)
    result, wanted = json.loads(text), range(start, stop)
    assert [row for gap in result["missing_rows"] for row in range(*gap)] == [
        r for r in wanted if r not in done
    ]
    (output,) = result["outputs"]
    shapes = output.get("row_shapes") or [output["shape"][1:]] * output["shape"][0]
    expected = [[row + 1 if row in done else 0] * shape[0] for row, shape in zip(wanted, shapes, strict=True)]
    assert output["data"] == [value for row in expected for value in row]
    assert all(shapes[row - start] == [widths[row]] for row in wanted if row in done)
