import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tritonq.core.tensors import DTYPES
from tritonq_workers.planning.spec import TensorSpec
from tritonq_workers.planning.validation import JobRejected, convert

PLAIN = [name for name in DTYPES if name not in ("BYTES", "BF16")]
WHOLE = [name for name in PLAIN if not name.startswith("FP")]


def converted(array, datatype):
    return convert(np.asarray(array), TensorSpec("X", datatype, ()), range(10, 10 + len(array)))


@given(st.sampled_from(PLAIN).flatmap(lambda name: arrays(DTYPES[name], 1)), st.sampled_from(WHOLE))
def test_a_value_becomes_an_integer_exactly_when_it_is_one_in_range(array, datatype):
    value = array.item()
    low, high = (
        (0, 1) if datatype == "BOOL" else (np.iinfo(DTYPES[datatype]).min, np.iinfo(DTYPES[datatype]).max)
    )
    if math.isfinite(value) and value == int(value) and low <= value <= high:
        assert converted(array, datatype).item() == value
    else:
        with pytest.raises(JobRejected):
            converted(array, datatype)


@pytest.mark.parametrize(
    ("values", "datatype"),
    [
        ([1, 1.5], "INT32"),
        ([1, 2**31], "INT32"),
        ([1, 2.0**63], "INT64"),
        ([1, -1], "UINT64"),
        ([1, 2], "BOOL"),
        ([1, 1e39], "FP32"),
        ([1, 70000], "FP16"),
        ([1, 1e39], "BF16"),
    ],
)
def test_a_change_of_value_names_the_input_and_the_row(values, datatype):
    with pytest.raises(JobRejected, match=f"input 'X', row 11, .* {datatype} cannot hold"):
        converted(values, datatype)


@pytest.mark.parametrize("datatype", ["FP16", "FP32", "BF16"])
def test_floats_may_round_and_keep_what_is_not_finite(datatype):
    values = [0.1, np.inf, np.nan, 1e-300]
    np.testing.assert_allclose(converted(values, datatype).astype(float), values, rtol=0.01, atol=1e-30)


def test_text_and_numbers_never_turn_into_each_other():
    with pytest.raises(JobRejected, match="holds numbers"):
        converted([1], "BYTES")
    with pytest.raises(JobRejected, match="holds text"):
        converted(np.array([b"1"], object), "INT32")
