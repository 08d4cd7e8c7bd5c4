"""Tests wait on conditions, never for a fixed time."""

import time


def eventually(condition, timeout=30, every=0.02):
    """The condition's first true value."""
    give_up_at = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"still false after {timeout} s"
        time.sleep(every)
    return value
