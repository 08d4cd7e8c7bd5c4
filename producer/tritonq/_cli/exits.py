"""The exit code that each error gives."""

from tritonq._errors import InvalidInput, InvalidSettings, TritonqError


def exit_code(error: TritonqError) -> int:
    return 2 if isinstance(error, InvalidInput | InvalidSettings) else 1
