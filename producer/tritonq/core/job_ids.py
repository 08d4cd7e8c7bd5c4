"""Job ids. Each is 32 hex digits: the time in microseconds, so that ids sort by age, and 72 random bits."""

import os
import time


def new_job_id() -> str:
    return f"{time.time_ns() // 1000:014x}{os.urandom(9).hex()}"


def is_older_than(job_id: str, seconds: float) -> bool:
    """Returns whether the id was made over `seconds` ago. It is only a hint, since hosts' clocks differ."""
    return job_id < f"{int((time.time() - seconds) * 1e6):014x}"
