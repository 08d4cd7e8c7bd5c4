"""Decides what to do about a failed call. It is pure: times and chance come in as arguments."""

from enum import Enum, StrEnum, auto
from typing import NamedTuple

from tritonq.core.backoff import backoff
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.failures import Cause

ATTEMPTS_TO_BLAME = 2
_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 2.0
_SPLIT_JOBS_AFTER = 1.0


class FailedCall(NamedTuple):
    cause: Cause
    attempts: int = 0
    """How often these rows had failed before."""
    waited: float = 0
    """For how many seconds Triton has been turning them away."""
    searching: bool = False
    """The call was part of a search for bad rows."""
    exclusive: bool = False
    """It was part of a search during which the model ran nothing else."""
    divisible: bool = False
    """The chunk has several rows that are still wanted, and could be sent apart."""
    several_jobs: bool = False
    dynamic_batching: bool = False
    """Triton may have batched the call with another, and failed both for the fault of one."""
    skip_bad_rows: bool = False
    has_bad_rows: bool = False
    """The job has already skipped some rows."""
    lost_process: bool = False
    """The chunk hung or crashed a processor."""
    model_was_alive: bool = True
    """The replica was known to answer just before the call."""


class Action(Enum):
    REQUEUE = auto()
    """Run the rows again as soon as a replica can take them."""
    WAIT = auto()
    """Run them again after `delay`. The failure does not count against them."""
    RETRY = auto()
    """Run them again after `delay`."""
    SEARCH = auto()
    """Look for the bad rows in a new task."""
    HALVE = auto()
    BLAME_ROW = auto()
    FAIL_JOB = auto()


class Search(StrEnum):
    """What a search looks for. The values are stored in tasks."""

    ERRORS = "errors"
    CRASHES = "crashes"
    TIMEOUTS = "timeouts"
    PROCESSOR = "processor"
    """A row that hangs or crashes a processor."""


class Decision(NamedTuple):
    action: Action
    attempts: int = 0
    """How many failures count against the rows from now on."""
    delay: float = 0
    split_jobs: bool = False
    """Each job of the chunk gets a task of its own, so that none waits for another's trouble."""
    search: Search = Search.ERRORS
    exclusive: bool = True
    """The search needs the model to itself."""


def decide(call: FailedCall, settings: ModelSettings, jitter: float) -> Decision:
    cause = call.cause
    if cause is Cause.OUTAGE:
        return Decision(Action.REQUEUE, call.attempts)
    if cause.is_transient:
        split = cause is Cause.DECLINED and call.waited > _SPLIT_JOBS_AFTER
        return Decision(Action.WAIT, call.attempts, wait_delay(call.waited, jitter), split)

    search, searching = _search_for(call), call.searching or call.exclusive
    if cause is Cause.MALFORMED:
        if not call.several_jobs:
            return Decision(Action.FAIL_JOB)
        return Decision(Action.SEARCH if searching else Action.RETRY, call.attempts, split_jobs=True)
    is_harmful = search.search is not Search.ERRORS
    if searching and search.exclusive and not call.exclusive:
        return search
    if searching and (call.divisible or call.several_jobs):
        return search if is_harmful else Decision(Action.HALVE)
    if searching:
        # A model whose process is dead fails every row with the same message as the row that killed it.
        attempts = call.attempts + (cause is not Cause.MODEL_DEAD or call.model_was_alive)
        if cause is Cause.INVALID or attempts >= ATTEMPTS_TO_BLAME:
            # A call that timed out may only have waited behind another, so its row is not skipped.
            is_unproven = cause is Cause.TIMEOUT and not call.model_was_alive
            return Decision(Action.FAIL_JOB if is_unproven else Action.BLAME_ROW)
        if is_harmful:
            return search._replace(attempts=attempts)
        delay = 0 if call.has_bad_rows else backoff(1, settings.backoff_base, settings.backoff_cap, jitter)
        return Decision(Action.RETRY, attempts, delay)

    if cause.is_crash:
        # One crash may be chance. After a second, every further retry would cost a restart.
        return search if call.attempts else Decision(Action.RETRY, 1)
    if cause is Cause.INVALID:
        row_is_known = not (call.divisible or call.several_jobs or call.dynamic_batching)
        return Decision(Action.BLAME_ROW) if row_is_known and not call.skip_bad_rows else search
    # A retry could hang the model again, and a job that is known to have bad rows would crawl.
    retries = 0 if cause is Cause.TIMEOUT or call.has_bad_rows else settings.retries
    if call.attempts >= retries or (call.divisible and cause is not Cause.FAULT):
        return search
    attempts = call.attempts + 1
    delay = backoff(attempts, settings.backoff_base, settings.backoff_cap, jitter)
    return Decision(Action.RETRY, attempts, delay, split_jobs=attempts > 1)


def _search_for(call: FailedCall) -> Decision:
    """Returns the search that suits a failure. It runs beside other tasks if those cannot have caused it."""
    if call.lost_process:
        return Decision(Action.SEARCH, search=Search.PROCESSOR, exclusive=False)
    if call.cause.is_crash or call.cause is Cause.TIMEOUT:
        return Decision(Action.SEARCH, search=Search.CRASHES if call.cause.is_crash else Search.TIMEOUTS)
    is_own_error = call.cause in (Cause.FAULT, Cause.INVALID) and not call.dynamic_batching
    return Decision(Action.SEARCH, exclusive=not is_own_error)


def wait_delay(waited: float, jitter: float) -> float:
    """Returns the next delay for rows that are not at fault. It grows with the seconds they have waited."""
    return backoff(1, _SHORTEST_WAIT + waited, _LONGEST_WAIT, jitter)
