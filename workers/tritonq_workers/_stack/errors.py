"""What the local stack raises."""

from tritonq._errors import TritonqError


class StackError(TritonqError):
    """A part of the local stack cannot be installed or started, or has died."""
