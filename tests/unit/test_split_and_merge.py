"""From a caller's arrays to blocks, chunks and pieces, and back, with an identity function for a model."""

import math
import pickle
from itertools import pairwise
from unittest import mock

import msgpack
import msgpack_numpy
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tritonq.client import upload as uploading
from tritonq.client.assembler import ResultAssembler, StreamAssembler
from tritonq.client.inputs import to_columns
from tritonq.client.submit import Submission
from tritonq.core.codec import Block, OutputItem, Piece, Unreadable, encode_index
from tritonq.core.options import InferenceOptions
from tritonq.core.record import JobRecord
from tritonq.core.tensors import DTYPES, bytes_array, size_of
from tritonq_workers.execution import result_buffer
from tritonq_workers.planning.chunks import ClaimedJob, Segment, pack_rows
from tritonq_workers.planning.planner import Planner
from tritonq_workers.planning.spec import ModelSpec, TensorSpec
from tritonq_workers.settings import ModelSettings, WorkerSettings
from tritonq_workers.triton.bursts import joined, requests_in
from tritonq_workers.triton.failures import TritonError
from tritonq_workers.triton.transport import InferRequest, InferResponse

SETTINGS = WorkerSettings.load()


def random_array(chance, datatype, shape):
    count = math.prod(shape)
    if datatype == "BYTES":
        return bytes_array([chance.bytes(chance.integers(6)) for _ in range(count)], shape)
    if datatype == "BOOL":
        return chance.random(shape) < 0.5
    return np.frombuffer(chance.bytes(count * DTYPES[datatype].itemsize), DTYPES[datatype]).reshape(shape)


def bits(rows):
    return [(row.dtype, row.shape, row.tolist() if row.dtype.hasobject else row.tobytes()) for row in rows]


@st.composite
def jobs(draw):
    chance, rows = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.integers(1, 60))
    inputs, specs = {}, {}
    for name in "ABC"[: draw(st.integers(1, 3))]:
        datatype = draw(st.sampled_from(list(DTYPES)))
        shape = tuple(draw(st.lists(st.integers(0, 3), min_size=1, max_size=2)))
        if draw(st.booleans()):
            inputs[name] = random_array(chance, datatype, (rows, *shape))
        else:
            shapes = [tuple(chance.integers(1, 3, len(shape))) for _ in range(rows)]
            inputs[name] = [random_array(chance, datatype, each) for each in shapes]
        specs[name] = TensorSpec(name, datatype, (-1,) * len(shape))
    cuts = sorted({0, rows, *draw(st.lists(st.integers(0, rows), max_size=4))})
    return inputs, ModelSpec("m", "1", draw(st.integers(1, 9)), specs, specs), cuts


@settings(max_examples=300)
@given(jobs(), st.integers(16, 600), st.integers(1, 300), st.booleans(), st.randoms())
def test_every_row_returns_to_its_place(job, block_bytes, chunk_bytes, by_length, chance):
    inputs, spec, cuts = job
    with mock.patch.object(uploading, "BLOCK_BYTES", block_bytes):
        upload = uploading.Upload(to_columns(inputs), SETTINGS)
    stored = {"index": encode_index(upload.starts), **dict(enumerate(map(b"".join, upload.blocks())))}
    limits, pieces = ModelSettings(max_chunk_bytes=chunk_bytes), {}

    for span in pairwise(cuts):  # Each is a task of its own.
        record = JobRecord(rows=upload.rows, input_bytes=upload.bytes, blocks=len(upload.starts) - 1)
        task_job = ClaimedJob(record, [span], deadline=1, clock=lambda: 0)
        planner = Planner(spec, InferenceOptions(), limits, by_length, lambda _, field: stored[field])
        answers = []
        for chunk in planner.chunks([task_job], lambda _, error: pytest.fail(str(error))):
            sizes = [sum(map(size_of, segment.tensors.values())) for segment in chunk.segments]
            assert chunk.size <= spec.max_batch_size
            assert chunk.size == 1 or sum(sizes) <= chunk_bytes
            assert len({str([a.shape[1:] for a in each.tensors.values()]) for each in chunk.segments}) == 1
            answers += [
                result_buffer._Answer(each, each.tensors, size)
                for each, size in zip(chunk.segments, sizes, strict=True)
            ]
        chance.shuffle(answers)
        with mock.patch.multiple(result_buffer, BLOCK_BYTES=block_bytes, SMALL_BYTES=block_bytes // 8):
            for each in result_buffer._pieces_of(answers):
                assert len(each.data) == len(bytes(each.data))
                pieces[each.span[2:]] = Piece.decode(b"".join(each.views))

    assembler, order, parts = ResultAssembler(0, upload.rows), StreamAssembler(), []
    for (start, stop), piece in sorted(pieces.items()):
        assembler.add(OutputItem(start, stop, piece))
        parts += order.add(OutputItem(start, stop, piece))
    result = assembler.result("1")
    assert result.valid.all()
    assert [part.start for part in parts] == [0, *(part.stop for part in parts[:-1])]
    for name, given_rows in inputs.items():
        assert bits(result[name]) == bits(given_rows)
        assert bits([row for part in parts for row in part.outputs[name]]) == bits(given_rows)


def test_rows_whose_answer_lacks_an_output_get_an_empty_array():
    assembler = ResultAssembler(0, 3)
    assembler.add(OutputItem(0, 2, Piece({})))
    assembler.add(OutputItem(2, 3, Piece({"Y": np.ones((1, 1))})))
    assert [row.tolist() for row in assembler.result("1")["Y"]] == [[], [], [1]]


def test_rows_whose_shapes_never_repeat_are_not_hoarded():
    job = ClaimedJob(JobRecord(), (), deadline=1, clock=lambda: 0)
    rows = (Segment(job, n, n + 1, {"X": np.zeros((1, n + 1))}) for n in range(1000))
    next(pack_rows(rows, most_rows=8))
    assert next(rows).start < 100


@given(jobs(), st.integers(16, 600), st.integers(1, 300), st.integers(2, 6))
def test_bursts_hold_the_batches_that_would_go_one_by_one(job, block_bytes, chunk_bytes, burst_size):
    inputs, spec, cuts = job
    assume(all(each.datatype != "BYTES" for each in spec.inputs.values()))
    with mock.patch.object(uploading, "BLOCK_BYTES", block_bytes):
        upload = uploading.Upload(to_columns(inputs), SETTINGS)
    stored = {"index": encode_index(upload.starts), **dict(enumerate(map(b"".join, upload.blocks())))}
    record = JobRecord(rows=upload.rows, input_bytes=upload.bytes, blocks=len(upload.starts) - 1)
    limits = ModelSettings(max_chunk_bytes=chunk_bytes)

    def requests(most):
        planner = Planner(spec, InferenceOptions(), limits, False, lambda _, at: stored[at], burst_size=most)
        task_job = ClaimedJob(record, list(pairwise(cuts)), deadline=1, clock=lambda: 0)
        for chunk in planner.chunks([task_job], lambda _, error: pytest.fail(str(error))):
            assert chunk.batches <= most
            whole = InferRequest("m", "1", (), {}, inputs=[each.tensors for each in chunk.segments])
            for each in requests_in(whole._replace(batches=chunk.batches)) if chunk.batches > 1 else [whole]:
                yield {name: [bits(part[name]) for part in each.inputs] for name in inputs}

    assert list(requests(burst_size)) == list(requests(1))


def test_a_run_of_batches_is_cut_into_even_bursts():
    job = ClaimedJob(JobRecord(), (), deadline=1, clock=lambda: 0)
    chunks = pack_rows([Segment(job, 0, 83, {"X": np.zeros((83, 1))})], most_rows=8, burst_size=8)
    assert [(chunk.size, chunk.batches) for chunk in chunks] == [(40, 5), (40, 5), (3, 1)]


@pytest.mark.parametrize(
    "outputs",
    [
        [{"Y": np.zeros((3, 2))}, {"Y": np.zeros((5, 2))}],
        [{"Y": np.zeros((4, 2))}, {"Y": np.zeros((4, 3))}],
        [{"Y": np.zeros((4, 2))}, {"Y": np.zeros((4, 2), np.float32)}],
        [{"Y": np.zeros((4, 2))}, {"Y": np.zeros((4, 2)), "Z": np.zeros(4)}],
        [{"Y": np.zeros(())}, {"Y": np.zeros(())}],
    ],
)
def test_unlike_answers_to_a_burst_are_not_joined(outputs):
    with pytest.raises(TritonError, match="differ in shape"):
        joined([InferResponse(each, {}) for each in outputs])


def test_a_block_stays_under_a_mebibyte():
    for inputs in (np.zeros((3000, 384), np.float32), np.zeros(3 << 20, np.uint8), ["x" * 2000] * 1500):
        sizes = [len(b"".join(block)) for block in uploading.Upload(to_columns(inputs), SETTINGS).blocks()]
        assert len(sizes) > 1
        assert 900_000 < max(sizes) < 1 << 20


def test_a_large_input_has_blocks_of_just_under_two_mebibytes():
    upload = uploading.Upload(to_columns(np.zeros(65 << 20, np.uint8)), SETTINGS)
    assert 2_000_000 < max(len(b"".join(block)) for block in upload.blocks()) < 2 << 20


def test_a_large_input_has_the_fingerprint_that_the_first_release_gave_it():
    submission = Submission(SETTINGS, "double", {}, None)
    submission.add(np.zeros((17_000, 1024), np.float32), "key", None)
    ((job, _),) = submission._jobs
    assert job.fingerprint == "cee7a186428968951aa090ba7043c1e69baaf9a04290673358d86904d68f60d4"


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


@pytest.mark.parametrize("form", [{b"kind": b"O"}, {b"kind": b"", b"type": "|O"}, {b"kind": b"V"}])
def test_a_pickled_array_is_refused_unread(form):
    array = msgpack_numpy.encode(np.zeros(1)) | {b"data": pickle.dumps(Trap())} | form
    with pytest.raises(Unreadable):
        Block.decode(msgpack.packb({"tensors": {"X": ["array", array]}}))
