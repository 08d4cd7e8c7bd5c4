"""Errors that pass, and rows that are to blame."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest

from tests.models import KILLS_MODEL, KILLS_TRITON, RAISES, REJECTS, UNAVAILABLE
from tests.rows import assert_doubled, numbered
from tests.waiting import eventually
from tritonq import InvalidInput, JobFailed


def test_a_transient_error_is_retried_chunk_by_chunk_with_backoff(site, journal):
    site.worker(backoff_base=0.1)
    assert_doubled(
        site.client().infer("double", numbered(5), parameters=journal.parameters(fail_first=3)), numbered(5)
    )
    assert all(np.diff([call["at"] for call in journal.calls()]) >= [0.05, 0.1, 0.2])

    journal.path.unlink()
    site.client().infer("double", numbered(640), parameters=journal.parameters(fail_first=1))
    assert [len(call["rows"]) for call in journal.calls()] == [64] * 11


def test_invalid_input_is_never_retried(client, journal):
    with pytest.raises(JobFailed, match="row 0: a row is out of range") as raised:
        client.infer("double", numbered(1, REJECTS), parameters=journal.parameters())
    assert (raised.value.code, len(journal.calls())) == ("invalid_input", 1)


@pytest.mark.parametrize(
    ("value", "code", "message"),
    [(RAISES, "model_error", "ValueError: a poisoned row"), (REJECTS, "invalid_input", "out of range")],
)
def test_a_bad_row_fails_its_job_by_number_in_tritons_words(client, value, code, message):
    job = client.submit("double", numbered(1000, at_777=value))
    error = job.wait(60).error
    assert (error.code, error.message[:8]) == (code, "row 777:")
    assert message in error.message
    assert job.id in [status.id for status in client.jobs(state="failed")]


def test_skipped_rows_keep_their_places(client):
    x = numbered(3000, width=384, at_0=RAISES, at_1=REJECTS, at_1500=RAISES, at_2999=RAISES)
    job = client.submit("double", x, on_row_error="skip")
    result, bad = job.result(60), [0, 1, 1500, 2999]
    assert list(result.errors) == np.flatnonzero(~result.valid).tolist() == bad
    assert "a poisoned row" in result.errors[0]
    assert result.errors[1] == "a row is out of range"
    assert np.isnan(result["Y"][bad]).all()
    np.testing.assert_array_equal(result["Y"][result.valid], 2 * x[result.valid])
    assert (job.status().state, job.status().rows_failed) == ("succeeded", 4)
    assert [row for part in job.stream() for row in part.errors] == bad


def test_a_long_run_of_bad_rows_is_no_broken_model(client):
    x = numbered(200)
    x[100:] = RAISES
    assert list(client.infer("double", x, on_row_error="skip", timeout=90).errors) == list(range(100, 200))
    assert list(client.infer("double", x[-1:], on_row_error="skip", timeout=30).errors) == [0]
    assert list(client.infer("double", [[REJECTS]] * 3, on_row_error="skip", timeout=30).errors) == [0, 1, 2]
    with pytest.raises(JobFailed, match="every other row tried"):
        client.infer("double", x[-3:], on_row_error="skip", timeout=30)


def test_a_neighbour_does_not_sit_through_a_bad_rows_retries(site):
    site.worker(retries=1000, backoff_base=0.01, share_requests=True)
    bad, good = site.client().submit_many("double", [numbered(1, RAISES), numbered(1)])
    assert_doubled(good.result(30), numbered(1))
    assert "trying again" in bad.status().detail


def test_a_row_that_the_model_is_never_willing_to_take_holds_up_only_its_job(client):
    stuck, good = client.submit_many("double", [numbered(1, UNAVAILABLE), numbered(1)])
    assert_doubled(good.result(30), numbered(1))
    assert "come back later" in eventually(lambda: stuck.status().detail)
    stuck.cancel()


def test_halving_gets_past_out_of_memory(client):
    assert_doubled(
        client.infer("double", numbered(300), parameters={"most_rows": 5}, timeout=60), numbered(300)
    )


def test_single_rows_get_past_timeouts(site):
    site.worker(request_timeout=0.5)
    assert_doubled(
        site.client().infer("puppet", numbered(8), parameters={"sleep_per_row": 0.15}), numbered(8)
    )


def test_jobs_that_share_a_chunk_with_a_bad_row_succeed(client):
    inputs = [numbered(2, n) for n in range(20)]
    inputs[7], inputs[8], inputs[9] = numbered(2, at_1=RAISES), numbered(2, at_0=REJECTS), {"Z": [[1]]}
    results = client.results(client.submit_many("double", inputs), 60, return_exceptions=True)
    assert [n for n, result in enumerate(results) if isinstance(result, JobFailed)] == [7, 8, 9]
    assert "row 1:" in str(results[7])
    assert_doubled(results[6], inputs[6])


def test_a_row_that_tritons_batcher_merged_with_a_bad_one_is_not_blamed(site, journal):
    site.workers(2, retries=0, max_in_flight=8)
    client, values = site.client(), [RAISES if n % 2 else n for n in range(24)]
    jobs = [
        client.submit("batcher", numbered(1, value), parameters=journal.parameters(n=n))
        for n, value in enumerate(values)
    ]
    assert [job.wait(90).state for job in jobs] == ["succeeded", "failed"] * 12
    assert any(call["requests"] > 1 and call["rows"] == [RAISES] for call in journal.calls())


@pytest.mark.parametrize("on_row_error", ["fail", "skip"])
def test_a_model_that_fails_on_everything_is_given_up_on(client, journal, on_row_error):
    parameters = journal.parameters(fail_while=str(journal.path))
    job = client.submit("double", numbered(100_000), parameters=parameters, on_row_error=on_row_error)
    status = job.wait(60)
    assert status.error.message.endswith("and on every other row tried: the accelerator hiccuped")
    assert status.rows_failed == 0
    assert len(journal.calls()) < 500  # The job has 1,563 chunks.


def test_a_model_that_breaks_in_mid_job_gets_no_row_skipped(site, tmp_path):
    site.worker(backoff_base=0.01)
    client = site.client()
    broken, x = tmp_path / "broken", numbered(64 * 150, width=100)
    job = client.submit(
        "double", x, parameters={"fail_while": str(broken), "sleep": 0.01}, on_row_error="skip"
    )
    eventually(lambda: job.status().rows_done)
    broken.touch()
    eventually(lambda: site.raw().exists(site.key("health")) and "hiccuped" in (job.status().detail or ""))
    broken.unlink()
    assert_doubled(job.result(60), x)


@contextmanager
def supervised(triton, is_broken):
    """Restarts Triton whenever it needs it, as an orchestrator or an operator would."""
    done = threading.Event()

    def supervise():
        while not done.wait(0.05):
            if not triton.running or is_broken():
                triton.kill()
                triton.start()

    supervisor = threading.Thread(target=supervise)
    supervisor.start()
    try:
        yield
    finally:
        done.set()
        supervisor.join()


@pytest.mark.parametrize("killer", [KILLS_TRITON, KILLS_MODEL])
def test_a_row_that_crashes_the_model_is_found(site, killer):
    triton = site.own_triton("double")
    site.worker()
    client, raw, x = site.client(), site.raw(), numbered(2, at_1=killer)
    seen = set()

    def model_is_dead():
        pause = raw.get(site.key("pause:double")) or b""
        return b"not healthy" in pause and pause not in seen and not seen.add(pause)

    with supervised(triton, model_is_dead):
        guilty, innocent = (
            client.submit("double", x, on_row_error="skip"),
            client.submit("double", numbered(1)),
        )
        result = guilty.result(150)
        assert_doubled(innocent.result(60), numbered(1))
    assert list(result.errors) == [1]
    assert "it crashed Triton" in result.errors[1]


def test_a_row_that_crashes_triton_gets_no_other_models_row_blamed(site):
    triton = site.own_triton("double", "whole")
    site.worker()
    client = site.client()
    with supervised(triton, lambda: False):
        innocent = client.submit("whole", numbered(1), parameters={"sleep": 2})
        guilty = client.submit("double", numbered(1, KILLS_TRITON), parameters={"sleep": 1})
        assert "row 0: it crashed Triton" in guilty.wait(150).error.message
        assert_doubled(innocent.result(60), numbered(1))


def test_a_model_that_was_dead_already_blames_nobody(site):
    triton = site.own_triton("double")
    worker = site.worker()
    client = site.client()
    killer = client.submit("double", numbered(1, KILLS_MODEL))
    eventually(lambda: "restart Triton" in (killer.status().detail or ""))
    killer.cancel()
    innocent = client.submit("double", numbered(1))
    eventually(lambda: worker.log.read_text().count(innocent.id) >= 5, timeout=60)
    triton.kill()
    triton.start()
    assert_doubled(innocent.result(60), numbered(1))


def test_an_error_has_its_row_as_a_field(client):
    cases = [("double", numbered(100, at_70=REJECTS), 70), ("running_sum", [1, 2.5], 1), ("typo", [1], None)]
    for model, inputs, row in cases:
        with pytest.raises(JobFailed) as raised:
            client.infer(model, inputs, timeout=30)
        assert raised.value.row == row
    with pytest.raises(InvalidInput) as raised:
        client.submit_many("double", [[[1.0], [2.0], [None]]])
    assert raised.value.row == 2
