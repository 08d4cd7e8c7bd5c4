"""Models that answer a request with any number of responses."""

import asyncio

import pytest

from tests.waiting import eventually
from tritonq import JobFailed


def tokens(result):
    return [[response["TOKEN"].item() for response in row] for row in result.responses]


def told(part):
    return part.outputs["TOKEN"].item() if part.outputs else None, part.final, part.attempt


@pytest.fixture
def hold(tmp_path):
    """While this file exists, the model holds back each row's second token."""
    (path := tmp_path / "hold").touch()
    yield path
    path.unlink(missing_ok=True)


@pytest.mark.parametrize("model", ["counter", "whole_counter"])
@pytest.mark.parametrize("final_on_last", [False, True])
def test_each_row_has_its_own_responses(client, model, final_on_last):
    counts = [3, 0, 1, 5] * 75
    job = client.submit(model, counts, parameters={"final_on_last": final_on_last})
    result = job.result(90)
    assert tokens(result) == [list(range(count)) for count in counts]
    assert result.responses[0][0]["TOKEN"].shape == (1,)
    assert result.valid.all()
    assert sorted(part.start for part in job.stream() if part.final) == list(range(300))


def test_responses_arrive_while_the_row_runs_and_a_reader_can_resume(shared, client, hold):
    job = client.submit("whole_counter", [3], parameters={"hold_while": str(hold)})
    first = next(job.stream(timeout=30))
    assert (first.start, first.parameters, told(first)) == (0, {}, (0, False, 1))
    assert job.status().state == "running"

    async def resume():
        async with shared.async_client() as other:
            stream = other.job(job.id).stream(after=first.cursor, timeout=30)
            hold.unlink()
            return [told(part) async for part in stream]

    rest = [(1, False, 1), (2, False, 1), (None, True, 1)]
    assert asyncio.run(resume()) == rest
    assert [told(part) for part in job.stream()] == [(0, False, 1), *rest]


def test_an_error_in_mid_stream_belongs_to_its_row(client):
    with pytest.raises(JobFailed, match="row 1: the stream broke off"):
        client.infer("counter", [2, -2, 2], timeout=30)
    job = client.submit("counter", [2, -2, 2], on_row_error="skip")
    result = job.result(30)
    assert (result.errors, result.valid.tolist()) == ({1: "the stream broke off"}, [True, False, True])
    assert tokens(result) == [[0, 1]] * 3
    assert [(part.start, part.final) for part in job.stream() if part.errors] == [(1, True)]


def test_an_error_counts_at_once_even_if_its_stream_never_ends(client):
    with pytest.raises(JobFailed, match="row 0: the stream broke off"):
        client.infer("counter", [-1], parameters={"never_final": True}, timeout=30)


def test_cancellation_reaches_triton(client, journal, hold):
    job = client.submit("counter", [3], parameters=journal.parameters(hold_while=str(hold)))
    next(job.stream(timeout=30))
    job.cancel()
    eventually(lambda: any(call.get("canceled") for call in journal.calls()))
    partial = job.result(partial=True)
    assert (tokens(partial), partial.valid.tolist()) == ([[0]], [False])


def test_a_restarted_row_is_never_spliced(site, hold):
    worker = site.worker(lease_seconds=1)
    job = site.client().submit("counter", [2], parameters={"hold_while": str(hold)})
    live = job.stream(timeout=60)
    assert told(next(live)) == (0, False, 1)
    worker.kill()
    hold.unlink()
    site.worker()
    second_attempt = [(0, False, 2), (1, False, 2), (None, True, 2)]
    assert [told(part) for part in live] == [told(part) for part in job.stream()] == second_attempt
    assert tokens(job.result()) == [[0, 1]]
