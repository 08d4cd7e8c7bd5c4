"""What the local stack raises."""

from tritonq.core.errors import TritonqError


class StackError(TritonqError):
    """A part of the local stack cannot be installed or started, or has died."""
