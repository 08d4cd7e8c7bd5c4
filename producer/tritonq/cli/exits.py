"""The exit code that each error gives. `docs/cli.md` lists them."""

from tritonq.core import errors

INTERRUPTED = 130
_CODES: dict[type[errors.TritonqError], int] = {
    errors.InvalidInput: 2,
    errors.InvalidSettings: 2,
    errors.IdempotencyConflict: 2,
    errors.JobNotFound: 3,
    errors.JobFailed: 4,
    errors.JobCanceled: 5,
    errors.DeadlineExceeded: 6,
    errors.WaitTimeout: 7,
    errors.QueueFull: 8,
    errors.StoreUnavailable: 9,
}


def exit_code(error: errors.TritonqError) -> int:
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), 1)
