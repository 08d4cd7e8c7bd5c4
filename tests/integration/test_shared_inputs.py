"""`shared`: one row's value for all the rows of a job."""

import asyncio
import json

import numpy as np
import pandas as pd
import pytest

from tests.waiting import eventually
from tritonq import IdempotencyConflict, InvalidInput, JobFailed


@pytest.mark.parametrize("times", [2, [2], [[2]], np.float32(2)])
def test_every_row_gets_the_value(client, times):
    texts = [str(n) * (n % 5) for n in range(30)]
    result = client.infer("text", texts, shared={"TIMES": times, "END": "é"}, timeout=30)
    assert result["REPEATED"].ravel().tolist() == [f"{text * 2}é".encode() for text in texts]


def test_jobs_that_share_a_request_keep_their_own_values(site):
    client = site.client()
    jobs = [client.submit("text", ["a" * n], shared={"TIMES": n}) for n in range(40)]
    site.worker(share_requests=True)
    results = list(client.results(jobs, 30))
    assert [result["REPEATED"].item() for result in results] == [b"a" * n * n for n in range(40)]
    assert any(result["LONGEST"].item() > result["LENGTH"].item() for result in results)


@pytest.mark.parametrize("rows", [1, 300])
def test_a_worker_of_format_1_gets_no_task_that_it_would_fail(site, rows):
    client, raw, x = site.client(), site.raw(), np.ones((rows, 1))

    def formats():
        """Returns the format of each job's task, by job and run."""
        return {
            tuple(span.decode().split()[:2]): json.loads(raw.get(key))["format"]
            for key in raw.keys(site.key("task:*"))
            for span in raw.lrange(key.replace(b":task:", b":members:"), 0, -1)
        }

    jobs = [
        client.submit("double", x),
        client.submit("double", pd.DataFrame(x, columns=["width"])),
        client.submit("double", x, shared={"BY": 1}),
        client.submit("double", x, class_count={"Y": 1}),
        client.submit("double", x),
    ]
    assert [formats()[job.id, "1"] for job in jobs] == [1, 2, 2, 2, 1]
    for job in jobs:
        job.cancel()
        job.retry()
    assert [formats()[job.id, "2"] for job in jobs] == [1, 2, 2, 2, 1]


def test_it_is_stored_once_and_outlasts_the_rows_beside_it(site):
    client, raw, value = site.client(), site.raw(), np.arange(25_000, dtype=np.int32)
    x = np.random.default_rng(0).random((96, 20_000), np.float32)
    job = client.submit(
        "echo", {"IN_FP32": x}, shared={"IN_INT32": value}, outputs=["OUT_INT32"], batch_size=2
    )
    stored = raw.hgetall(site.key(f"input:{job.id}"))
    assert len(stored) > 5
    assert sum(map(len, stored.values())) < x.nbytes + 1.1 * value.nbytes
    site.worker()
    np.testing.assert_array_equal(job.result(60)["OUT_INT32"], np.tile(value, (96, 1)), strict=True)
    eventually(lambda: not site.lasting_keys())


def test_a_model_with_no_batch_axis_gets_the_value_as_it_is_or_as_rows(client):
    for by in (10, [10]):
        assert client.infer("scale", [[1, 2], [3, 4]], shared={"BY": by}, timeout=30)["TOTAL"].tolist() == [
            40,
            60,
        ]
    assert client.infer("scale", {"BY": [3]}, shared={"X": [1, 2]}, timeout=30)["TOTAL"].tolist() == [3, 6]
    by_row = client.infer("scale", [[[1, 2]], [[3, 4]]], shared={"BY": [10]}, batch_size=1, timeout=30)
    assert by_row["TOTAL"].tolist() == [[10, 20], [30, 40]]


def test_the_async_client_and_submit_many_take_it(shared):
    async def run():
        async with shared.async_client() as client:
            jobs = await client.submit_many("text", [["a"], ["b"]], shared={"TIMES": 3})
            return [result["REPEATED"].item() for result in await client.results(jobs, 30)]

    assert asyncio.run(run()) == [b"aaa", b"bbb"]


def test_another_value_conflicts_with_an_idempotency_key(site):
    client = site.client()
    first = client.submit("text", ["a"], shared={"TIMES": 1}, idempotency_key="k")
    assert client.submit("text", ["a"], shared={"TIMES": 1}, idempotency_key="k").id == first.id
    with pytest.raises(IdempotencyConflict):
        client.submit("text", ["a"], shared={"TIMES": 2}, idempotency_key="k")


def test_an_input_of_one_row_beside_longer_ones_is_pointed_to_it(site):
    client, inputs, remedy = site.client(), {"TEXT": ["a", "b"], "TIMES": [2]}, r"shared=\{'TIMES': value\}"
    early = client.submit("text", inputs)
    site.worker()
    with pytest.raises(JobFailed, match=remedy):
        early.result(30)
    eventually(client.models)
    with pytest.raises(InvalidInput, match=remedy):
        client.submit("text", inputs)


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        (["TIMES"], InvalidInput, "must be a dict"),
        ({"": 1}, InvalidInput, "a shared input's name"),
        ({"TIMES": None}, InvalidInput, "shared input 'TIMES' holds None"),
        ({"TIMES": [[1], [1, 2]]}, InvalidInput, "not rectangular"),
        ({"TIMES": np.zeros(65 << 20, np.uint8)}, InvalidInput, "over the limit"),
        ({"TIMES": 1, "TEXT": "a"}, InvalidInput, "both an input and shared"),
        ({"TIME": 1}, JobFailed, "did you mean 'TIMES'"),
        ({"END": "!"}, JobFailed, "missing input 'TIMES'"),
        ({"TIMES": [1, 2]}, JobFailed, r"shared input 'TIMES' is INT64 of shape \[2\]"),
        ({"TIMES": 1.5}, JobFailed, "shared input 'TIMES' is FP64"),
    ],
)
def test_a_bad_value_is_named(client, given, error, words):
    with pytest.raises(error, match=words):
        client.infer("text", {"TEXT": ["a", "b"]}, shared=given, timeout=30)
