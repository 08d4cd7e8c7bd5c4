"""The local stack: real Redis, Triton and tritonq processes on loopback, with no Docker and no root."""
