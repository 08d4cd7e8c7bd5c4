"""Slots of shared memory never overlap, and an output that Triton has not written is never read."""

from contextlib import closing
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from tests.rows import numbered
from tritonq.core.errors import InvalidSettings
from tritonq.core.settings import MIB
from tritonq_workers.planning.spec import ModelSpec, TensorSpec
from tritonq_workers.settings import WorkerSettings
from tritonq_workers.triton.grpc.slots import Slot
from tritonq_workers.triton.grpc.wire import raw_inputs
from tritonq_workers.triton.region import FOLDER, REGION_BYTES, Region, is_removed, remove_leftovers
from tritonq_workers.triton.transport import InferRequest


@given(st.lists(st.integers(-9, 9), max_size=30))
def test_slots_never_overlap_and_join_again_when_released(steps):
    with closing(Region()) as region:
        taken = []
        for step in steps:
            if step > 0:
                taken.append((region.take(256 * step), 256 * step))
            elif taken:
                region.release(*taken.pop(step % len(taken)))
            assert all(start + size <= following for (start, size), (following, _) in pairwise(sorted(taken)))
        for slot in taken:
            region.release(*slot)
        assert region._gaps == [(0, REGION_BYTES)]


def test_a_region_is_bounded_and_kept_until_it_is_closed():
    with closing(Region()) as region:
        assert [region.take(30 * MIB) for _ in range(3)] == [0, 30 * MIB, None]
        remove_leftovers()
        assert not (region.is_spent or is_removed(region.name))
        (FOLDER / region.name).unlink()
        assert region.is_spent and is_removed(region.name)
    assert region.take(256) is None
    assert not is_removed("tritonq-on-another-host")


def test_an_output_with_a_shape_but_no_bytes_is_not_taken_from_the_slot():
    """Triton 2.51's Python backend gives such outputs under NumPy 2."""
    spec = ModelSpec("m", "1", 8, {}, {"Y": TensorSpec("Y", "FP32", (2048,))})
    request = InferRequest("m", "1", (), {}, inputs=[{"X": numbered(8, width=2048)}], spec=spec)
    answer = service_pb2.ModelInferResponse(outputs=[{"name": "Y", "datatype": "FP32", "shape": [8, 2048]}])
    with closing(Region()) as region:
        slot, _ = Slot.fill(region, request, raw_inputs(request), outputs=True)
        assert slot.read([answer.SerializeToString()]) is None
        region.memory[:MIB] = bytes(MIB)
        assert not slot.read([answer.SerializeToString()]).outputs["Y"].any()
        slot.release()
        slot, _ = Slot.fill(region, request, raw_inputs(request), outputs=True)
        assert slot.read([answer.SerializeToString()]) is None


def test_the_setting_is_auto_true_or_false(monkeypatch):
    for text, value in (("auto", "auto"), ("true", True), ("false", False)):
        monkeypatch.setenv("TRITONQ_TRITON_SHARED_MEMORY", text)
        assert WorkerSettings.load().triton_shared_memory == value
    monkeypatch.setenv("TRITONQ_TRITON_SHARED_MEMORY", "cuda")
    with pytest.raises(InvalidSettings, match='write "auto", true or false'):
        WorkerSettings.load()
