"""The retry policy, as a table: what is known about a failed call, and what is done about it."""

import itertools

import pytest

from tritonq_workers.execution.retry_policy import Action, Decision, FailedCall, decide
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.failures import Cause

SETTINGS = ModelSettings(retries=3, backoff_base=1, backoff_cap=3)
REQUEUE, WAIT, RETRY, SEARCH, HALVE, BLAME_ROW, FAIL_JOB = Action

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
    (FailedCall(Cause.FAULT, attempts=3), Decision(SEARCH)),
    (FailedCall(Cause.FAULT, has_bad_rows=True), Decision(RETRY, 1, 1)),
    (FailedCall(Cause.FAULT, attempts=1, has_bad_rows=True), Decision(SEARCH)),
    (FailedCall(Cause.TOO_LARGE, divisible=True), Decision(SEARCH)),
    (FailedCall(Cause.TOO_LARGE), Decision(RETRY, 1, 1)),
    (FailedCall(Cause.TIMEOUT, divisible=True), Decision(SEARCH)),
    (FailedCall(Cause.INVALID), Decision(BLAME_ROW)),
    (FailedCall(Cause.INVALID, divisible=True), Decision(SEARCH)),
    (FailedCall(Cause.INVALID, several_jobs=True), Decision(SEARCH)),
    (FailedCall(Cause.INVALID, dynamic_batching=True), Decision(SEARCH)),
    (FailedCall(Cause.INVALID, skip_bad_rows=True), Decision(SEARCH)),
    (FailedCall(Cause.MALFORMED, divisible=True), Decision(FAIL_JOB)),
    (FailedCall(Cause.MALFORMED, divisible=True, several_jobs=True), Decision(RETRY, split_jobs=True)),
    (FailedCall(Cause.CUT_OFF), Decision(RETRY, 1)),
    (FailedCall(Cause.MODEL_DEAD, attempts=1), Decision(SEARCH)),
]
SEARCHING = [
    (FailedCall(Cause.INVALID, divisible=True), Decision(HALVE)),
    (FailedCall(Cause.MALFORMED, divisible=True), Decision(FAIL_JOB)),
    (FailedCall(Cause.MALFORMED, several_jobs=True), Decision(SEARCH, split_jobs=True)),
    (FailedCall(Cause.CUT_OFF, attempts=1, divisible=True), Decision(SEARCH)),
    (FailedCall(Cause.MALFORMED), Decision(FAIL_JOB)),
    (FailedCall(Cause.INVALID, skip_bad_rows=True), Decision(BLAME_ROW)),
    (FailedCall(Cause.FAULT), Decision(RETRY, 1, 1)),
    (FailedCall(Cause.FAULT, has_bad_rows=True), Decision(RETRY, 1, 0)),
    (FailedCall(Cause.FAULT, attempts=1), Decision(BLAME_ROW)),
    (FailedCall(Cause.CUT_OFF), Decision(SEARCH, 1)),
    (FailedCall(Cause.MODEL_DEAD, attempts=1), Decision(BLAME_ROW)),
    (FailedCall(Cause.MODEL_DEAD, attempts=1, model_was_alive=False), Decision(SEARCH, 1)),
]


@pytest.mark.parametrize(("call", "decision"), TRANSIENT + ORDINARY)
def test_an_ordinary_task(call, decision):
    assert decide(call, SETTINGS, jitter=1) == decision


@pytest.mark.parametrize(("call", "decision"), TRANSIENT + SEARCHING)
def test_a_search_for_bad_rows(call, decision):
    assert decide(call._replace(exclusive=True), SETTINGS, jitter=1) == decision


def test_jitter_takes_off_up_to_half_of_a_delay():
    assert decide(FailedCall(Cause.FAULT), SETTINGS, jitter=0).delay == 0.5


def test_no_row_is_blamed_for_what_another_row_or_an_outage_may_have_caused():
    for cause, attempts, exclusive, divisible in itertools.product(Cause, range(6), *[(False, True)] * 2):
        call = FailedCall(cause, attempts, exclusive=exclusive, divisible=divisible, dynamic_batching=True)
        if decide(call, SETTINGS, jitter=1).action is BLAME_ROW:
            assert (exclusive, divisible, cause.is_transient) == (True, False, False)
