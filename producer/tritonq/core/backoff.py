"""The wait before another attempt: at a chunk, a notification or a Redis command."""

import random


def backoff(failures: int, base: float, cap: float, jitter: float | None = None) -> float:
    """Returns the seconds to wait: `base` after the first failure, doubling up to `cap`.

    `jitter`, from 0 to 1 and random by default, picks a point in the upper half of that wait.
    """
    longest = min(cap, base * 2.0 ** min(failures - 1, 60))
    return longest * (1 + (random.random() if jitter is None else jitter)) / 2
