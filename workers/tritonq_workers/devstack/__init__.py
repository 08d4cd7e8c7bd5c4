"""Internal. The local stack: real Redis, Triton and tritonq processes, with no Docker and no root."""

from tritonq.core.errors import TritonqError


class StackError(TritonqError):
    """A part of the local stack cannot be installed or started, or has died."""
