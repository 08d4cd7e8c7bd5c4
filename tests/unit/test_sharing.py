"""When a worker puts rows of different jobs in one request."""

from dataclasses import replace

import pytest

from tritonq_workers.execution.sharing import Sharing, SharingByModel
from tritonq_workers.planning.spec import ModelSpec

DETECTOR = ModelSpec("m", "1", 8, {}, {"COUNT": None, "BOXES": None}, dynamic_batching=True)


def test_each_output_has_to_prove_itself():
    sharing = Sharing(None, DETECTOR, None)
    for asked in (["COUNT"], []):
        for _ in range(20):
            assert not sharing.is_allowed(asked)
            sharing.note_aligned(asked)
        assert sharing.is_allowed(asked)
        assert sharing.is_allowed(["BOXES"]) == (not asked)


@pytest.mark.parametrize(
    "kind", [{"max_batch_size": 0}, {"decoupled": True}, {"sequence_slots": 4}, {"one_row_requests": True}]
)
def test_the_setting_does_not_apply_to_a_model_that_takes_no_batches(kind):
    models = SharingByModel(None)
    models.of(DETECTOR, True, ())
    assert models.allowed_models() == {"m": True}
    models.of(replace(DETECTOR, version="2", **kind), True, ())
    assert models.allowed_models() == {}
