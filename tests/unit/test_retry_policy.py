"""The retry policy, as a table: what is known about a failed call, and what is done about it."""

import itertools

import pytest

from tritonq_workers.execution.retry_policy import Action, Decision, FailedCall, Search, decide
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.failures import Cause

SETTINGS = ModelSettings(retries=3, backoff_base=1, backoff_cap=3)
REQUEUE, WAIT, RETRY, SEARCH, HALVE, BLAME_ROW, FAIL_JOB = Action
BESIDE_OTHERS = Decision(SEARCH, exclusive=False)
FOR_CRASHES, FOR_TIMEOUTS = (Decision(SEARCH, search=each) for each in (Search.CRASHES, Search.TIMEOUTS))

TRANSIENT = [
    (FailedCall(Cause.OUTAGE, attempts=2), Decision(REQUEUE, 2)),
    (FailedCall(Cause.BUSY, attempts=2), Decision(WAIT, 2, 0.05)),
    (FailedCall(Cause.BUSY, waited=0.45), Decision(WAIT, 0, 0.5)),
    (FailedCall(Cause.BUSY, waited=600), Decision(WAIT, 0, 2)),
    (FailedCall(Cause.DECLINED, waited=0.45), Decision(WAIT, 0, 0.5)),
    (FailedCall(Cause.DECLINED, waited=600), Decision(WAIT, 0, 2, split_jobs=True)),
]
ORDINARY = [
    (FailedCall(Cause.FAULT, divisible=True), Decision(RETRY, 1, 1)),
    (FailedCall(Cause.FAULT, attempts=1), Decision(RETRY, 2, 2, split_jobs=True)),
    (FailedCall(Cause.FAULT, attempts=2), Decision(RETRY, 3, 3, split_jobs=True)),
    (FailedCall(Cause.FAULT, attempts=3), BESIDE_OTHERS),
    (FailedCall(Cause.FAULT, attempts=3, dynamic_batching=True), Decision(SEARCH)),
    (FailedCall(Cause.FAULT, has_bad_rows=True), BESIDE_OTHERS),
    (FailedCall(Cause.TOO_LARGE, divisible=True), Decision(SEARCH)),
    (FailedCall(Cause.TOO_LARGE), Decision(RETRY, 1, 1)),
    (FailedCall(Cause.TIMEOUT, divisible=True), FOR_TIMEOUTS),
    (FailedCall(Cause.TIMEOUT), FOR_TIMEOUTS),
    (FailedCall(Cause.INVALID), Decision(BLAME_ROW)),
    (FailedCall(Cause.INVALID, divisible=True), BESIDE_OTHERS),
    (FailedCall(Cause.INVALID, several_jobs=True), BESIDE_OTHERS),
    (FailedCall(Cause.INVALID, dynamic_batching=True), Decision(SEARCH)),
    (FailedCall(Cause.INVALID, skip_bad_rows=True), BESIDE_OTHERS),
    (FailedCall(Cause.MALFORMED, divisible=True), Decision(FAIL_JOB)),
    (FailedCall(Cause.MALFORMED, divisible=True, several_jobs=True), Decision(RETRY, split_jobs=True)),
    (FailedCall(Cause.CUT_OFF), Decision(RETRY, 1)),
    (FailedCall(Cause.MODEL_DEAD, attempts=1), FOR_CRASHES),
]
SEARCHING = [
    (FailedCall(Cause.INVALID, divisible=True), Decision(HALVE)),
    (FailedCall(Cause.MALFORMED, divisible=True), Decision(FAIL_JOB)),
    (FailedCall(Cause.MALFORMED, several_jobs=True), Decision(SEARCH, split_jobs=True)),
    (FailedCall(Cause.CUT_OFF, attempts=1, divisible=True), FOR_CRASHES),
    (FailedCall(Cause.MALFORMED), Decision(FAIL_JOB)),
    (FailedCall(Cause.INVALID, skip_bad_rows=True), Decision(BLAME_ROW)),
    (FailedCall(Cause.FAULT), Decision(RETRY, 1, 1)),
    (FailedCall(Cause.FAULT, has_bad_rows=True), Decision(RETRY, 1, 0)),
    (FailedCall(Cause.FAULT, attempts=1), Decision(BLAME_ROW)),
    (FailedCall(Cause.CUT_OFF), FOR_CRASHES._replace(attempts=1)),
    (FailedCall(Cause.MODEL_DEAD, attempts=1), Decision(BLAME_ROW)),
    (FailedCall(Cause.MODEL_DEAD, attempts=1, model_was_alive=False), FOR_CRASHES._replace(attempts=1)),
    (FailedCall(Cause.TIMEOUT, divisible=True), FOR_TIMEOUTS),
    (FailedCall(Cause.TIMEOUT), FOR_TIMEOUTS._replace(attempts=1)),
    (FailedCall(Cause.TIMEOUT, attempts=1), Decision(BLAME_ROW)),
    (FailedCall(Cause.TIMEOUT, attempts=1, model_was_alive=False), Decision(FAIL_JOB)),
]
SEARCHING_BESIDE_OTHERS = [
    (FailedCall(Cause.FAULT, divisible=True), Decision(HALVE)),
    (FailedCall(Cause.FAULT), Decision(RETRY, 1, 1)),
    (FailedCall(Cause.FAULT, attempts=1), Decision(BLAME_ROW)),
    (FailedCall(Cause.INVALID), Decision(BLAME_ROW)),
    (FailedCall(Cause.FAULT, attempts=1, dynamic_batching=True), Decision(SEARCH)),
    (FailedCall(Cause.TOO_LARGE, attempts=1), Decision(SEARCH)),
    (FailedCall(Cause.TIMEOUT, attempts=1), FOR_TIMEOUTS),
    (FailedCall(Cause.CUT_OFF, attempts=1), FOR_CRASHES),
]


@pytest.mark.parametrize(("call", "decision"), TRANSIENT + ORDINARY)
def test_an_ordinary_task(call, decision):
    assert decide(call, SETTINGS, jitter=1) == decision


@pytest.mark.parametrize(("call", "decision"), TRANSIENT + SEARCHING)
def test_a_search_for_bad_rows(call, decision):
    assert decide(call._replace(exclusive=True), SETTINGS, jitter=1) == decision


@pytest.mark.parametrize(("call", "decision"), TRANSIENT + SEARCHING_BESIDE_OTHERS)
def test_a_search_beside_other_tasks(call, decision):
    assert decide(call._replace(searching=True), SETTINGS, jitter=1) == decision


def test_jitter_takes_off_up_to_half_of_a_delay():
    assert decide(FailedCall(Cause.FAULT), SETTINGS, jitter=0).delay == 0.5


def test_no_row_is_blamed_for_what_another_row_or_an_outage_may_have_caused():
    for cause, attempts, exclusive, divisible in itertools.product(Cause, range(6), *[(False, True)] * 2):
        call = FailedCall(cause, attempts, exclusive=exclusive, divisible=divisible, dynamic_batching=True)
        calls = call, call._replace(searching=True)
        if BLAME_ROW in [decide(each, SETTINGS, jitter=1).action for each in calls]:
            assert (exclusive, divisible, cause.is_transient) == (True, False, False)
