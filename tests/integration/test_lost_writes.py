"""Redis comes back without its last writes, while workers and readers carry on."""

from itertools import islice

import httpx
import numpy as np
import pytest

from tests.by_hand import answer, claim
from tests.gateway.wire import events
from tests.lost_writes import losing_writes
from tests.rows import numbered
from tests.waiting import eventually
from tritonq import JobFailed
from tritonq.core.codec import Piece, ResponseInfo
from tritonq.core.record import JobSpan, Pin
from tritonq.store.leases import EncodedPiece, LeaseLost, ResponsePlace


@pytest.fixture
def redis(site):
    return site.own_redis(persistent=True)


def respond(lease, job, call, numbers, last=None):
    """Appends a call's responses to row 0. Each token is its call and its number."""
    responses = []
    for number in numbers:
        final = number == last
        piece = Piece({"TOKEN": np.array([call, number])}, response=ResponseInfo(0, 1, final, {}))
        place = ResponsePlace(str(call), number, final)
        responses.append(EncodedPiece(JobSpan(job.id, 1, 0, 1), piece.encode(), (), response=place))
    lease.append(responses, 0)


def test_a_row_that_lost_tokens_runs_again(site, redis):
    site.worker()
    job = site.client().submit("counter", [200], parameters={"sleep": 0.02})
    stream = job.stream(timeout=60)
    next(stream)
    with losing_writes(redis):
        stored = len(job.result(0, partial=True).responses[0])
        eventually(lambda: len(job.result(0, partial=True).responses[0]) > stored + 5)
    assert [each["TOKEN"].item() for each in job.result(60).responses[0]] == list(range(200))


@pytest.mark.parametrize("kept", [0, 2])
def test_responses_after_a_gap_are_ignored(site, redis, kept):
    client = site.client()
    job = client.submit("counter", [6])
    lease = claim(site, client)
    respond(lease, job, 1, range(kept))
    with losing_writes(redis):
        respond(lease, job, 1, range(kept, 4))
    respond(lease, job, 1, [4, 5], last=5)
    assert job.status().rows_done == 0


@pytest.mark.parametrize("rewritten", [2, 6])
def test_a_stream_that_has_given_lost_responses_does_not_go_on(site, redis, rewritten):
    client = site.client()
    job = client.submit("counter", [6])
    lease, stream = claim(site, client), job.stream(timeout=30)
    with losing_writes(redis):
        respond(lease, job, 1, range(4))
        assert [next(stream).outputs["TOKEN"][1] for _ in range(4)] == [0, 1, 2, 3]
    respond(lease, job, 2, range(rewritten), last=rewritten - 1)
    with pytest.raises(JobFailed, match="read it again from the start"):
        next(stream)
    assert [part.outputs["TOKEN"].tolist() for part in job.stream()] == [[2, n] for n in range(rewritten)]


def test_a_reader_never_joins_rows_of_two_model_versions(site, redis):
    client, x = site.client(), numbered(4)
    job = client.submit("double", x)
    lease, stream = claim(site, client), job.stream(timeout=30)
    with losing_writes(redis):
        lease.commit([answer(job, 2 * x[:2])], 0)
        assert next(stream).stop == 2
    lease.pin = Pin("2", False)
    lease.commit([answer(job, 3 * x[:2]), answer(job, 3 * x[2:], start=2)], 0)
    with pytest.raises(JobFailed, match="read it again from the start"):
        next(stream)
    assert job.result()["Y"].tolist() == (3 * x).tolist()


def test_a_sequence_whose_lock_was_lost_is_not_committed(site, redis):
    client = site.client()
    job = client.submit("adds_id", [1], sequence_ids=[5], keep_sequence_ids=True)
    lease = claim(site, client)
    with losing_writes(redis):
        assert lease.lock_sequence_id("5")
    with pytest.raises(LeaseLost):
        lease.commit([answer(job, np.ones((1, 1)))], 0)


def test_a_stream_is_resumed_only_after_a_response_that_redis_still_has(site, redis):
    client = site.client()
    job = client.submit("counter", [6])
    lease, stream = claim(site, client), job.stream(timeout=30)
    events_url = f"{site.gateway().url}/v2/jobs/{job.id}/events"
    respond(lease, job, 1, range(2))
    with losing_writes(redis):
        respond(lease, job, 1, range(2, 4))
        _, kept, _, lost = [next(stream).cursor for _ in range(4)]
        with httpx.stream("GET", events_url) as response:
            *_, (_, last_response_id, _), (kind, progress_id, _) = islice(events(response), 5)
        assert (last_response_id, kind, progress_id) == (lost, "progress", lost)

    def assert_refused():
        with pytest.raises(JobFailed, match="read it again from the start"):
            next(job.stream(after=lost, timeout=30))
        response = httpx.get(events_url, headers={"Last-Event-ID": lost})
        assert (response.status_code, response.json()["code"]) == (409, "data_lost")

    assert_refused()  # The cursor is past the end.
    respond(lease, job, 2, range(3))
    assert_refused()  # Another response has its number.
    respond(lease, job, 3, range(2), last=1)
    assert_refused()  # That one has been emptied.
    for cursor in (kept, "2"):  # The second is an older client's.
        assert [part.outputs["TOKEN"].tolist() for part in job.stream(after=cursor)] == [[3, 0], [3, 1]]
        with httpx.stream("GET", events_url, headers={"Last-Event-ID": cursor}) as response:
            kinds, ids, _ = zip(*events(response), strict=True)
        assert kinds == ("response", "response", "end")
        assert httpx.get(events_url, headers={"Last-Event-ID": ids[-1]}).status_code == 204
