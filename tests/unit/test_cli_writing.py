"""What the writers do with groups that a small job would not produce."""

import json
import tracemalloc

import numpy as np
import pytest

from tritonq import InvalidInput, Part
from tritonq.cli.writing import write_file
from tritonq.cli.writing.outcome import Outcome, RowGroup, from_parts
from tritonq.core.tensors import BFLOAT16


def column(*values):
    return np.array(values, object).reshape(-1, 1)


@pytest.mark.parametrize(("name", "groups"), [("y.npy", 256), ("y.npz", 256), ("y.jsonl", 8)])
def test_memory_does_not_grow_with_the_result(tmp_path, name, groups):
    def peak(count):
        parts = (RowGroup(64 * n, 64 * n + 64, {}, {"Y": np.full((64, 256), n, "f4")}) for n in range(count))
        tracemalloc.start()
        try:
            write_file(tmp_path / name, Outcome(parts, 64 * count, None))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(groups // 4) * 1.5 > peak(groups)


def test_a_later_group_can_widen_text_and_make_rows_ragged(tmp_path):
    groups = [
        RowGroup(0, 1, {0: "bad"}, {"T": np.empty((1, 0), object), "N": np.zeros((1, 0), int)}),
        RowGroup(1, 2, {}, {"T": column(b"a"), "N": np.array([[1]])}),
        RowGroup(2, 4, {3: "bad"}, {"T": column("café".encode(), b""), "N": np.array([[2, 3], [0, 0]])}),
    ]
    write_file(tmp_path / "y.npz", Outcome(groups, 4, None))
    assert {name: array.tolist() for name, array in np.load(tmp_path / "y.npz").items()} == {
        "T": [[""], ["a"], ["café"], [""]],
        "N": [1, 2, 3],
        "N.shapes": [[0], [1], [2], [0]],
        "_valid": [False, True, True, False],
    }


def test_awkward_values_are_kept(tmp_path):
    outputs = {
        "B": column(b"\xff\0a"),
        "F": np.array([[np.nan, -np.inf, 1.5]], BFLOAT16),
        "I": np.array([2**64 - 1], np.uint64),
    }
    for name in ("y.jsonl", "y.npz"):
        write_file(tmp_path / name, Outcome([RowGroup(0, 1, {}, outputs)], 1, None))
    spelled = {"B": [{"b64": "/wBh"}], "F": ["NaN", "-Infinity", 1.5], "I": 2**64 - 1}
    assert json.loads((tmp_path / "y.jsonl").read_text()) == {"row": 0, "outputs": spelled}
    arrays = np.load(tmp_path / "y.npz")
    assert (arrays["B"].item(), arrays["I"].item()) == (b"\xff\0a", 2**64 - 1)
    np.testing.assert_array_equal(arrays["F"], [[np.nan, -np.inf, 1.5]])


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path):
    (path := tmp_path / "y.npy").write_text("old")
    with pytest.raises(InvalidInput, match=r"end in NUL.*\.jsonl"):
        write_file(path, Outcome([RowGroup(0, 1, {}, {"B": column(b"a\0")})], 1, None))
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_responses_come_in_row_order_without_an_attempt_that_was_given_up():
    def part(row, token, **more):
        return Part(start=row, stop=row + 1, outputs={"T": token}, errors={}, cursor="", **more)

    parts = [part(0, "lost", final=False), part(1, "b"), part(0, "a", attempt=2)]
    groups = from_parts(parts, decoupled=True, fixed=False)
    assert [(group.start, group.responses) for group in groups] == [(0, [{"T": "a"}]), (1, [{"T": "b"}])]
