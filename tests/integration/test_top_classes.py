"""`class_count`: Triton's classification extension."""

from contextlib import closing

import numpy as np
import pytest
import tritonclient.grpc as direct

from tests.models import REJECTS
from tritonq import InvalidInput, JobFailed


@pytest.mark.parametrize("count", [1, 3, 9])
def test_the_classes_are_those_of_a_direct_call(client, triton, count):
    x = np.random.default_rng(0).random((60, 5), np.float32)
    given = direct.InferInput("X", x.shape, "FP32").set_data_from_numpy(x)
    with closing(direct.InferenceServerClient(triton.url)) as server:
        answer = server.infer(
            "double", [given], outputs=[direct.InferRequestedOutput("Y", class_count=count)]
        )
    result = client.infer("double", x, class_count={"Y": count}, batch_size=7, timeout=30)
    assert result["Y"].tolist() == answer.as_numpy("Y").tolist()


def test_other_outputs_and_other_jobs_keep_their_numbers(client):
    inputs = {"TEXT": ["abc"], "TIMES": [1]}
    ranked, plain = client.submit("text", inputs, class_count={"LENGTH": 1}), client.submit("text", inputs)
    assert {name: array.item() for name, array in ranked.result(30).items()} == {
        "REPEATED": b"abc",
        "LENGTH": b"3:0",
        "LONGEST": 3,
    }
    assert plain.result(30)["LENGTH"].item() == 3


def test_a_skipped_row_has_empty_classes(client):
    rows = [[REJECTS, 0], [1, 2]]
    result = client.infer("puppet", rows, class_count={"Y": 1}, on_row_error="skip", timeout=30)
    assert result["Y"].tolist() == [[b""], [b"4.000000:1"]]


def test_a_decoupled_model_gives_them_in_each_response(client):
    result = client.infer("counter", [2], class_count={"TOKEN": 1}, timeout=30)
    assert [each["TOKEN"].item() for each in result.responses[0]] == [b"0:0", b"1:0"]


def test_rows_of_a_model_with_no_batch_axis_are_never_ranked_together(client):
    x, top = [[1, 2], [4, 3]], {"Y": 2}
    with pytest.raises(JobFailed, match="pass batch_size=1 with class_count"):
        client.infer("whole", x, class_count=top, batch_size=2, timeout=30)
    assert client.infer("whole", x, class_count=top, batch_size=1, timeout=30)["Y"].tolist() == [
        [b"4.000000:1", b"2.000000:0"],
        [b"8.000000:0", b"6.000000:1"],
    ]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"class_count": 5}, InvalidInput, "must be a dict"),
        ({"class_count": {"LENGTH": 0}}, InvalidInput, "whole number from 1"),
        ({"class_count": {"LENGTH": 1}, "outputs": ["LONGEST"]}, InvalidInput, "outputs leaves out"),
        ({"class_count": {"LENGHT": 1}}, JobFailed, "did you mean 'LENGTH'"),
        ({"class_count": {"REPEATED": 1}}, JobFailed, "cannot rank output 'REPEATED'"),
    ],
)
def test_a_bad_count_is_named(client, options, error, words):
    with pytest.raises(error, match=words):
        client.infer("text", {"TEXT": ["a"], "TIMES": [1]}, timeout=30, **options)
