"""Decides what to do about a failed call. It is pure: times and chance come in as arguments."""

from enum import Enum, auto
from typing import NamedTuple

from tritonq.core.backoff import backoff
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.failures import Cause

_ATTEMPTS_TO_BLAME = 2
_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 2.0
_SPLIT_JOBS_AFTER = 1.0


class FailedCall(NamedTuple):
    cause: Cause
    attempts: int = 0
    """How often these rows had failed before."""
    waited: float = 0
    """For how many seconds Triton has been turning them away."""
    exclusive: bool = False
    """The call was part of a search for bad rows, so the model ran nothing else."""
    divisible: bool = False
    """The chunk has several rows that are still wanted, and could be sent apart."""
    several_jobs: bool = False
    dynamic_batching: bool = False
    """Triton may have batched the call with another."""
    skip_bad_rows: bool = False
    has_bad_rows: bool = False
    """The job has already skipped some rows."""
    model_was_alive: bool = True
    """The model's process was known to be alive before the search."""


class Action(Enum):
    REQUEUE = auto()
    """Run the rows again as soon as a replica can take them."""
    WAIT = auto()
    """Run them again after `delay`. The failure does not count against them."""
    RETRY = auto()
    """Run them again after `delay`."""
    SEARCH = auto()
    """Look for the bad rows in a new task that has the model to itself."""
    HALVE = auto()
    BLAME_ROW = auto()
    FAIL_JOB = auto()


class Decision(NamedTuple):
    action: Action
    attempts: int = 0
    """How many failures count against the rows from now on."""
    delay: float = 0
    split_jobs: bool = False
    """Each job of the chunk gets a task of its own, so that none waits for another's trouble."""


def decide(call: FailedCall, settings: ModelSettings, jitter: float) -> Decision:
    cause = call.cause
    if cause is Cause.OUTAGE:
        return Decision(Action.REQUEUE, call.attempts)
    if cause.is_transient:
        split = cause is Cause.DECLINED and call.waited > _SPLIT_JOBS_AFTER
        return Decision(Action.WAIT, call.attempts, wait_delay(call.waited, jitter), split)

    if cause is Cause.MALFORMED:
        if not call.several_jobs:
            return Decision(Action.FAIL_JOB)
        return Decision(Action.SEARCH if call.exclusive else Action.RETRY, call.attempts, split_jobs=True)
    if call.exclusive and (call.divisible or call.several_jobs):
        return Decision(Action.SEARCH if cause.is_crash else Action.HALVE)
    if call.exclusive:
        # A model whose process is dead fails every row with the same message as the row that killed it.
        attempts = call.attempts + (cause is not Cause.MODEL_DEAD or call.model_was_alive)
        if cause is Cause.INVALID or attempts >= _ATTEMPTS_TO_BLAME:
            return Decision(Action.BLAME_ROW)
        if cause.is_crash:
            return Decision(Action.SEARCH, attempts)
        delay = 0 if call.has_bad_rows else backoff(1, settings.backoff_base, settings.backoff_cap, jitter)
        return Decision(Action.RETRY, attempts, delay)

    if cause.is_crash:
        # One crash may be chance. After a second, every further retry would cost a restart.
        return Decision(Action.SEARCH) if call.attempts else Decision(Action.RETRY, 1)
    if cause is Cause.INVALID:
        row_is_known = not (call.divisible or call.several_jobs or call.dynamic_batching)
        return Decision(Action.BLAME_ROW if row_is_known and not call.skip_bad_rows else Action.SEARCH)
    # A job that is known to have bad rows gets one retry for each chunk, or it would crawl.
    retries = min(1, settings.retries) if call.has_bad_rows else settings.retries
    if call.attempts >= retries or (call.divisible and cause is not Cause.FAULT):
        return Decision(Action.SEARCH)
    attempts = call.attempts + 1
    delay = backoff(attempts, settings.backoff_base, settings.backoff_cap, jitter)
    return Decision(Action.RETRY, attempts, delay, split_jobs=attempts > 1)


def wait_delay(waited: float, jitter: float) -> float:
    """Returns the next delay for rows that are not at fault. It grows with the seconds they have waited."""
    return backoff(1, _SHORTEST_WAIT + waited, _LONGEST_WAIT, jitter)
