"""An ordinary ONNX model repository on the local stack."""

import os
import signal
from contextlib import closing

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import tritonclient.grpc as triton
import tritonclient.http as triton_http

from tests.acceptance.test_up import NO_WEB, Up
from tests.waiting import eventually
from tritonq import Client
from tritonq_workers.devstack.backends import served_models
from tritonq_workers.devstack.repository import SAMPLE_MODELS
from tritonq_workers.testing import Stack, StackError

SOFTMAX = "(float[N, 3] X) => (float[N, 3] Y) { Y = Softmax(X) }"
TOTAL = """(float[N, M] X, int64[N] PICK) => (float[N, M] Y, float[N] PICKED) {
    zero = Constant<value_ints = [0]>()  total = ReduceSum(X, zero)
    shape = Shape(X)  Y = Expand(total, shape)
    table = Constant<value_floats = [10.0, 20.0]>()  PICKED = Gather(table, PICK)
}"""
DETECTOR = """(float[N, 2] X) => (float[BOXES, 1] Y) {
    column = Constant<value_ints = [-1, 1]>()  all = Reshape(X, column)
    flat = Constant<value_ints = [-1]>()  scores = Reshape(X, flat)
    found = Cast<to = 9>(scores)  Y = Compress<axis = 0>(all, found)
}"""
IN_PAIRS = """max_batch_size: 2 instance_group [{ count: 1 }]
dynamic_batching { max_queue_delay_microseconds: 20000000 }"""
FULL = """platform: "onnxruntime_onnx" max_batch_size: 8 default_model_filename: "weights.onnx"
input [{ name: "X" data_type: TYPE_FP32 dims: [-1] },
       { name: "PICK" data_type: TYPE_INT64 dims: [1] reshape { shape: [] } }]
output [{ name: "Y" data_type: TYPE_FP32 dims: [-1] },
        { name: "PICKED" data_type: TYPE_FP32 dims: [1] reshape { shape: [] } }]
instance_group [{ count: 1 }]
dynamic_batching { preferred_batch_size: [3] max_queue_delay_microseconds: 20000000 }"""


def ensemble(*steps):
    names = ["X", *(f"between{n}" for n in range(1, len(steps))), "Y"]
    listed = ", ".join(
        f"""{{ model_name: "{step}" model_version: -1
        input_map {{ key: "X" value: "{names[n]}" }} output_map {{ key: "Y" value: "{names[n + 1]}" }} }}"""
        for n, step in enumerate(steps)
    )
    return f"""platform: "ensemble" max_batch_size: 4 ensemble_scheduling {{ step [{listed}] }}
    input [{{ name: "X" data_type: TYPE_FP32 dims: [3] }}]
    output [{{ name: "Y" data_type: TYPE_FP32 dims: [3] }}]"""


def add(repository, name, graph=None, config=None, file="model.onnx"):
    (version := repository / name / "1").mkdir(parents=True)
    if graph:
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> model {graph}')
        onnx.save(model, version / file)
    if config:
        (version.parent / "config.pbtxt").write_text(config)


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    add(folder, "bare", SOFTMAX)
    add(folder, "partial", SOFTMAX, 'max_batch_size: 16 output [{ name: "Y" label_filename: "labels.txt" }]')
    (folder / "partial/labels.txt").write_text("red\ngreen\nblue\n")
    add(folder, "full", TOTAL, FULL, "weights.onnx")
    add(folder, "detector", DETECTOR, IN_PAIRS)
    add(folder, "fixed", "(double[2] X, double BY) => (double[2] Y) { Y = Mul(X, BY) }")
    add(folder, "words", "(string[N] A, string[N] B) => (string[N] Y) { Y = StringConcat(A, B) }")
    add(folder, "twice", config=ensemble("bare", "partial"))
    add(folder, "engine", SOFTMAX, file="model.plan")
    add(folder, "needs_engine", config=ensemble("bare", "engine"))
    return folder


@pytest.fixture(scope="module")
def stack(models):
    before = contents(models)
    with Stack(models, gateway=True) as stack:
        yield stack
    assert contents(models) == before


@pytest.fixture(scope="module")
def client(stack):
    with stack.client() as client:
        yield client


@pytest.mark.parametrize(("model", "times"), [("bare", 1), ("partial", 1), ("twice", 2)])
def test_the_answers_are_those_of_onnxruntime(client, models, model, times):
    x = expected = np.random.default_rng(0).random((50, 3), np.float32)
    session = onnxruntime.InferenceSession(models / "bare/1/model.onnx")
    for _ in range(times):
        (expected,) = session.run(None, {"X": expected})
    np.testing.assert_allclose(client.infer(model, x, timeout=60)["Y"], expected, atol=1e-6)


def test_the_graph_completes_the_configuration(stack):
    with closing(triton.InferenceServerClient(stack.triton_url)) as server:
        configs = [server.get_model_config(name).config for name in ("bare", "partial", "fixed")]
    assert [(each.max_batch_size, each.HasField("dynamic_batching")) for each in configs] == [
        (4, True),
        (16, True),
        (0, False),
    ]


def test_scalars_and_text(client):
    assert client.infer("fixed", {"X": [1, 2], "BY": [3]}, timeout=60)["Y"].tolist() == [3, 6]
    result = client.infer(
        "words", {"A": ["ç", b"\xff", ""]}, shared={"B": "!"}, on_row_error="skip", timeout=60
    )
    assert result["Y"][result.valid].tolist() == [["ç!".encode()], [b"!"]]
    assert "utf-8" in result.errors[1]


def test_a_dynamic_batch_is_one_call_and_a_bad_request_fails_alone(stack):
    def send_together(*picks):
        """Triton waits for all three requests. Each row of Y is the sum of the rows in its call."""
        answers = {}
        for number, pick in enumerate(picks):
            x = triton.InferInput("X", [1, 1], "FP32").set_data_from_numpy(np.float32([[10**number]]))
            index = triton.InferInput("PICK", [1, 1], "INT64").set_data_from_numpy(np.int64([[pick]]))
            server.async_infer(
                "full", [x, index], lambda result, error, n=number: answers.update({n: result or error})
            )
        eventually(lambda: len(answers) == 3)
        return [answers[number] for number in range(3)]

    with closing(triton.InferenceServerClient(stack.triton_url)) as server:
        good, mixed = send_together(0, 1, 0), send_together(0, 7, 1)
    assert [each.as_numpy("Y").tolist() for each in good] == [[[111]]] * 3
    assert [each.as_numpy("PICKED").tolist() for each in good] == [[[10]], [[20]], [[10]]]
    assert [mixed[0].as_numpy("Y").item(), mixed[2].as_numpy("Y").item()] == [1, 100]
    assert "INVALID_ARGUMENT" in mixed[1].status()


def test_requests_whose_outputs_are_not_rows_keep_their_own(stack):
    """Two boxes and none add up to the batch's two rows."""
    answers = {}
    with closing(triton.InferenceServerClient(stack.triton_url)) as server:
        for row in ((1, 2), (0, 0)):
            x = triton.InferInput("X", [1, 2], "FP32").set_data_from_numpy(np.float32([row]))
            server.async_infer(
                "detector", [x], lambda result, error, row=row: answers.update({row: result or error})
            )
        eventually(lambda: len(answers) == 2)
    assert {row: each.as_numpy("Y").tolist() for row, each in answers.items()} == {
        (1, 2): [[1], [2]],
        (0, 0): [],
    }


def test_top_classes_have_their_labels_through_the_client_and_the_gateway(stack, client):
    x = np.float32([[1, 3, 2], [5, 0, 1]])

    def ask(protocol, url):
        given = protocol.InferInput("X", x.shape, "FP32").set_data_from_numpy(x)
        wanted = protocol.InferRequestedOutput("Y", class_count=2)
        with closing(protocol.InferenceServerClient(url)) as server:
            return server.infer("partial", [given], outputs=[wanted]).as_numpy("Y").tolist()

    direct = ask(triton, stack.triton_url)
    assert direct[0][0].endswith(b":1:green")
    assert client.infer("partial", x, class_count={"Y": 2}, timeout=60)["Y"].tolist() == direct
    assert ask(triton_http, stack.gateway_url.removeprefix("http://")) == direct


def test_up_names_what_it_skips_and_serves_the_rest(tmp_path):
    add(models := tmp_path / "models", "bare", SOFTMAX)
    add(models, "torch", config='backend: "pytorch"  # backend: "python"')
    up = Up(tmp_path, ["--models", models, *NO_WEB], {})
    with up.process:
        try:
            with Client(up.addresses()["Redis"]) as client:
                assert client.infer("bare", [[0, 0, 0]], timeout=60)["Y"].sum() == pytest.approx(1)
        finally:
            up.end_with(signal.SIGTERM)
    assert "(serves bare)" in up.printed
    assert "model 'torch' needs the backend 'pytorch'" in up.printed


def test_an_ensemble_is_skipped_with_its_step(models, capsys):
    assert {"engine", "needs_engine"}.isdisjoint(served_models(models).names)
    printed = capsys.readouterr().err
    assert "'engine' needs the backend 'tensorrt'" in printed
    assert "'needs_engine' has the skipped step 'engine'" in printed


def test_a_repository_with_nothing_to_serve_is_refused(tmp_path):
    add(tmp_path, "saved", config='platform: "tensorflow_savedmodel"')
    with pytest.raises(StackError, match=r"'saved' needs the backend 'tensorflow'.*tritonserver on PATH"):
        Stack(tmp_path).__enter__()


def test_onnxruntime_is_installed_only_when_needed(models, tmp_path):
    assert served_models(SAMPLE_MODELS).packages == []
    assert served_models(models).packages == ["onnxruntime"]
    add(tmp_path, "bare", SOFTMAX)
    (tmp_path / "requirements.txt").write_text("onnxruntime==1.20.1")
    assert served_models(tmp_path).packages == ["onnxruntime==1.20.1"]
