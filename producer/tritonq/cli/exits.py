"""The exit code that each error gives. `docs/cli.md` lists them."""

from tritonq.core.errors import (
    DeadlineExceeded,
    IdempotencyConflict,
    InvalidInput,
    InvalidSettings,
    JobCanceled,
    JobFailed,
    JobNotFound,
    QueueFull,
    StoreUnavailable,
    TritonqError,
    WaitTimeout,
)

INTERRUPTED = 130
_CODES: dict[type[TritonqError], int] = {
    InvalidInput: 2,
    InvalidSettings: 2,
    IdempotencyConflict: 2,
    JobNotFound: 3,
    JobFailed: 4,
    JobCanceled: 5,
    DeadlineExceeded: 6,
    WaitTimeout: 7,
    QueueFull: 8,
    StoreUnavailable: 9,
}


def exit_code(error: TritonqError) -> int:
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), 1)
