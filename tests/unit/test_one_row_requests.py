"""Which configurations get a request for each row, and what that request holds."""

import numpy as np
import pytest

from tritonq_workers.execution.calls import _without_row_axis
from tritonq_workers.planning.spec import ModelSpec

X = {"name": "X", "data_type": "TYPE_FP32", "dims": [-1]}
SHAPE = {"name": "SHAPE", "data_type": "TYPE_INT32", "dims": [2], "is_shape_tensor": True}


def spec(steps=(), **config):
    return ModelSpec.parse({"name": "m", "max_batch_size": 8, "input": [X]} | config, "1", steps)


@pytest.mark.parametrize(
    ("batch_input", "one_row"),
    [
        ({}, True),  # Triton leaves out the default kind, BATCH_ELEMENT_COUNT.
        ({"kind": "BATCH_ACCUMULATED_ELEMENT_COUNT"}, True),
        ({"kind": "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO"}, True),
        ({"kind": "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE"}, True),
        ({"kind": "BATCH_ITEM_SHAPE"}, False),
        ({"kind": "BATCH_ITEM_SHAPE_FLATTEN"}, False),
    ],
)
def test_a_batch_input_that_counts_requests(batch_input, one_row):
    step = spec(batch_input=[batch_input])
    assert step.one_row_requests == spec(steps=[spec(), step]).one_row_requests == one_row


def test_an_ensemble_has_dynamic_batching_only_if_every_step_has():
    batching = spec(dynamic_batching={})
    assert spec(steps=[batching, batching]).dynamic_batching
    assert not spec(steps=[batching, spec()]).dynamic_batching


def test_a_shape_tensor_is_sent_with_no_batch_axis():
    model = spec(input=[X, SHAPE])
    bare = _without_row_axis({"X": np.ones((1, 3)), "SHAPE": np.array([[4, 5]])}, model)
    assert (model.one_row_requests, list(bare), bare["SHAPE"].tolist()) == (True, ["SHAPE"], [4, 5])


def test_an_ensemble_with_no_batch_axis_keeps_its_input_whole_unless_it_takes_prompts():
    step, prompts = spec(batch_input=[{}]), X | {"name": "text_input"}
    assert not spec(steps=[step], max_batch_size=0).one_row_requests
    assert spec(steps=[step], max_batch_size=0, input=[prompts]).one_row_requests
