"""What goes in comes out, and what cannot is refused in the model's own terms."""

import enum

import numpy as np
import pytest

from tests.models import TYPES
from tests.rows import assert_doubled, numbered
from tritonq import InvalidInput, JobFailed
from tritonq.core.tensors import DTYPES


def test_every_type_arrives_unchanged(client):
    chance, inputs = np.random.default_rng(1), {}
    for name in TYPES[1:-1]:
        inputs[f"IN_{name}"] = np.frombuffer(chance.bytes(60 * DTYPES[name].itemsize), DTYPES[name]).reshape(
            20, 3
        )
    inputs["IN_BOOL"] = chance.random((20, 3)) < 0.5
    result = client.infer("echo", inputs, timeout=30)
    assert len(result) == len(inputs)
    for name, given in inputs.items():
        back = result[name.replace("IN_", "OUT_")]
        assert (back.dtype, back.shape, back.tobytes()) == (given.dtype, given.shape, given.tobytes())


def test_text_arrives_unchanged(client):
    texts = ["", "nul\0\0", "é漢🙂\u202e", b"\xff\xfe\0", b"", "x" * 100_000] * 3
    back = client.infer("echo", {"IN_BYTES": texts}, timeout=30)["OUT_BYTES"]
    assert back.tolist() == [[text.encode() if isinstance(text, str) else text] for text in texts]


def read_only(x, _):
    x.flags.writeable = False
    return x


def memory_mapped(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r")


class Frame:
    def __init__(self, x, _):
        self.x = x

    def __array__(self, dtype=None, copy=None):
        return self.x


@pytest.mark.parametrize(
    "form",
    [
        lambda x, _: x.tolist(),
        lambda x, _: list(x),
        lambda x, _: x.astype(np.float64),
        lambda x, _: x.astype(np.int64),
        lambda x, _: x.astype(">f4"),
        lambda x, _: np.asfortranarray(x),
        lambda x, _: np.repeat(x, 2, axis=0)[::2],
        read_only,
        memory_mapped,
        Frame,
    ],
)
def test_ordinary_input_just_works(client, tmp_path, form):
    x = np.arange(900 * 300, dtype=np.float32).reshape(900, 300)
    assert_doubled(client.infer("double", form(x.copy(), tmp_path), timeout=30), x)


def test_several_inputs_and_outputs_and_an_optional_one(client):
    inputs = {"TEXT": list("abcdefghi"), "TIMES": np.arange(9, dtype=np.int64)}
    result = client.infer("text", inputs, timeout=30)
    assert sorted(result) == ["LENGTH", "LONGEST", "REPEATED"]
    assert result["REPEATED"][:4].tolist() == [[b""], [b"b"], [b"cc"], [b"ddd"]]
    result = client.infer("text", inputs | {"END": ["!"] * 9}, outputs=["REPEATED"], timeout=30)
    assert (list(result), result["REPEATED"][2, 0]) == (["REPEATED"], b"cc!")


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        ("text", {"TEXT": ["a"]}, {}, r"missing input 'TIMES'.*takes 'TEXT' \(BYTES \[1\]\)"),
        ("text", {"text": ["a"], "TIMES": [1]}, {}, "unknown input 'text'.*did you mean 'TEXT'"),
        ("text", ["a"], {}, "pass a dict.*'TIMES'"),
        ("text", {"TEXT": ["a", "b"], "TIMES": [1, 1.5]}, {}, "'TIMES', row 1, holds 1.5.*INT32"),
        ("text", {"TEXT": ["long", "b"], "TIMES": [2**31, 1]}, {}, "'TIMES', row 0, holds 2147483648"),
        ("text", {"TEXT": [1], "TIMES": [1]}, {}, "'TEXT', row 0, holds numbers.*BYTES"),
        ("text", {"TEXT": [["a", "b"]], "TIMES": [1]}, {}, r"shape \[2\].*expects rows of shape \[1\]"),
        ("double", [1.0, 2.0], {}, "for a single row, wrap it in a list"),
        ("double", [[1.0], [1e39]], {}, "'X', row 1, holds 1e\\+39"),
        ("double", [[1.0]], {"outputs": ["Z"]}, "unknown output 'Z'.*gives 'Y'"),
        ("double", [[1.0]], {"sequence_ids": [1]}, "not stateful"),
        ("whole", np.ones((2, 2, 2)), {}, r"expects \[-1, -1\]"),
    ],
)
def test_what_the_model_cannot_take_fails_the_job(client, model, inputs, options, message):
    with pytest.raises(JobFailed, match=message) as raised:
        client.infer(model, inputs, timeout=30, **options)
    assert raised.value.code == "invalid_input"


def test_unequal_row_counts_are_refused_by_whoever_first_knows_the_model(site):
    client, inputs = site.client(), {"TEXT": ["a", "b"], "TIMES": [1]}
    early = client.submit("text", inputs)
    site.worker()
    error = early.wait(30).error
    assert error.code == "invalid_input"
    assert "'TEXT' has 2, 'TIMES' has 1" in error.message
    with pytest.raises(InvalidInput, match="'TEXT' has 2"):
        client.submit("text", inputs)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("duble", {}, "did you mean 'double'"),
        ("a:b *", {}, "it has .*double"),
        ("double", {"version": 7}, "only 1"),
    ],
)
def test_a_mistyped_model_names_the_close_ones(client, model, options, message):
    with pytest.raises(JobFailed, match=message) as raised:
        client.infer(model, [[1.0]], timeout=30, **options)
    assert raised.value.code == "model_not_found"


def test_a_model_with_no_batch_axis_gets_its_input_whole(client, journal):
    x = numbered(1500, width=384)
    assert_doubled(client.infer("whole", x, parameters=journal.parameters(), timeout=30), x)
    assert [len(call["rows"]) for call in journal.calls()] == [1500]
    total = client.infer("scale", {"X": numbered(5), "BY": [3]}, timeout=30)["TOTAL"]
    assert total.tolist() == [30, 30]


def test_a_batch_size_declares_that_axis_0_is_rows(client, journal):
    assert_doubled(
        client.infer("whole", numbered(10), batch_size=4, parameters=journal.parameters()), numbered(10)
    )
    assert sorted(len(call["rows"]) for call in journal.calls()) == [2, 4, 4]
    with pytest.raises(JobFailed, match=r"output 'Y' has shape \[3, 2\] for a chunk of 4 rows"):
        client.infer("whole", numbered(8), batch_size=4, parameters={"drop_row": True}, timeout=30)


def test_rows_of_different_shapes_are_grouped_and_come_back_in_order(client, journal):
    rows = [np.full(1 + n % 3, n, np.float32) for n in range(30)]
    result = client.infer("double", rows, parameters=journal.parameters(), timeout=30)
    assert [row.tolist() for row in result["Y"]] == [(2 * row).tolist() for row in rows]
    assert sorted(call["rows"] for call in journal.calls()) == [list(range(n, 30, 3)) for n in range(3)]


def test_an_ensemble(client):
    np.testing.assert_array_equal(
        client.infer("quadruple", numbered(500), timeout=30)["Y"], 4 * numbered(500)
    )


def test_texts_of_similar_length_share_a_chunk_unless_that_is_turned_off(client, site):
    lengths = [1 + 50 * (n % 2) for n in range(2400)]
    inputs = {"TEXT": [f"{n % 10}" * length for n, length in enumerate(lengths)], "TIMES": [1] * 2400}
    site.worker(group_by_length=False)
    for each, longest in ((client, lengths), (site.client(), [51] * 2400)):
        job = each.submit("text", inputs)
        result = job.result(60)
        assert result["REPEATED"].ravel().tolist() == [text.encode() for text in inputs["TEXT"]]
        assert result["LONGEST"].ravel().tolist() == longest
        assert [n for part in job.stream() for (n,) in part.outputs["LENGTH"]] == lengths


@pytest.mark.parametrize("name", [enum.StrEnum("Input", {"X": "X"}).X, np.str_("X")])
def test_a_name_may_be_any_kind_of_str(client, name):
    assert client.infer("scale", {name: np.ones((3, 2)), "BY": [2]}, timeout=30)["TOTAL"].tolist() == [6, 6]
