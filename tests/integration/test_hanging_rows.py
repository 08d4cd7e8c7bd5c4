"""A row that hangs the model, and a model that is slower than `request_timeout`."""

import pytest

from tests.fragile import HANGS, REFUSED, Fragile
from tests.rows import assert_doubled, numbered

TIMEOUT, HANG = 0.5, 3


@pytest.mark.parametrize(("warm", "place"), [(True, 37), (False, 0), (False, 5)])
def test_a_hanging_row_fails_no_other_job_and_is_sent_three_times_at_most(site, warm, place):
    model = Fragile(site)
    site.worker(request_timeout=TIMEOUT)
    client = site.client()
    if warm:
        client.infer("fragile", numbered(1), timeout=30)
    inputs = [numbered(1, HANGS if n == place else n) for n in range(80)]
    jobs = client.submit_many("fragile", inputs, parameters={"hang": HANG})
    results = client.results(jobs, 60, return_exceptions=True)
    assert "request_timeout" in str(results.pop(place))
    for result, x in zip(results, inputs[:place] + inputs[place + 1 :], strict=True):
        assert_doubled(result, x)
    assert model.journal.rows().count(HANGS) <= 3


def test_a_hanging_row_is_skipped_beside_a_second_replica(site):
    model = Fragile(site, replicas=2)
    site.worker(request_timeout=TIMEOUT)
    x = numbered(200, at_77=HANGS)
    result = site.client().infer("fragile", x, parameters={"hang": HANG}, on_row_error="skip", timeout=60)
    assert list(result.errors) == [77]
    assert model.journal.rows().count(HANGS) <= 3


@pytest.mark.parametrize(("was_quick", "share_requests"), [(False, False), (True, False), (False, True)])
def test_a_model_slower_than_the_timeout_fails_its_jobs_after_a_few_calls(site, was_quick, share_requests):
    model = Fragile(site)
    site.worker(request_timeout=TIMEOUT, share_requests=share_requests)
    client = site.client()
    if was_quick:
        client.infer("fragile", numbered(1), timeout=30)
    model.flag("slow").write_text("0.7")
    jobs = client.submit_many("fragile", [numbered(1, n) for n in range(100)], on_row_error="fail")
    jobs.append(client.submit("fragile", numbered(2000), on_row_error="skip"))
    for job in jobs:
        assert "request_timeout" in job.wait(60).error.message
    assert len(model.journal.calls()) < 40
    model.flag("slow").unlink()
    jobs[0].retry()
    assert_doubled(jobs[0].result(30), numbered(1, 0))


def test_a_job_that_is_too_slow_for_a_quick_model_fails_as_a_whole(site):
    model = Fragile(site)
    site.worker(request_timeout=TIMEOUT)
    client = site.client()
    client.infer("fragile", numbered(1), timeout=30)
    slow = client.submit("fragile", numbered(2000), parameters={"sleep": 0.7}, on_row_error="skip")
    quick = client.submit("fragile", numbered(3))
    assert "raise request_timeout" in slow.wait(60).error.message
    assert_doubled(quick.result(60), numbered(3))
    assert len(model.journal.calls()) < 40


def test_a_skipped_hanging_row_is_not_sent_again_to_judge_another(site):
    Fragile(site)
    site.worker(request_timeout=TIMEOUT, backoff_base=0.01, retries=1)
    client = site.client()
    client.infer("fragile", numbered(1), timeout=30)
    x = numbered(2, at_0=REFUSED, at_1=HANGS)
    job = client.submit("fragile", x, parameters={"hang": 1}, on_row_error="skip")
    assert "every other row tried" in job.wait(60).error.message
