"""Timing, tuning and the figures that come of it."""

import gc
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


@dataclass
class Figure:
    work: str
    name: str
    samples: list
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    aim: float | None = None
    note: str = field(default="")

    @property
    def median(self):
        return statistics.median(self.samples)

    @property
    def met(self):
        if self.at_least is not None:
            return self.median >= self.at_least
        return None if self.at_most is None else self.median <= self.at_most


def check(answer, expected, atol=0):
    merged = np.concatenate(answer) if isinstance(answer, list) else answer
    if merged.shape != expected.shape or not np.allclose(merged, expected, rtol=0, atol=atol):
        raise AssertionError("the answers do not agree")


def seconds(run, expected, atol=0):
    """From the call to the last result in hand. The answer is checked off the clock."""
    gc.collect()
    started = time.perf_counter()
    answer = run()
    elapsed = time.perf_counter() - started
    check(answer, expected, atol)
    return elapsed


def best_of(tunings, expected, tries=2):
    """The name and the function of the fastest tuning."""
    name = min(tunings, key=lambda name: min(seconds(tunings[name], expected) for _ in range(tries)))
    return name, tunings[name]


def race(contenders, expected, rounds, between=lambda: None, atol=0):
    """Each one's seconds. They take turns, so that a ratio compares neighbours in time."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            times[name].append(seconds(run, expected, atol))
            between()
    return times


def ratios(above, below):
    return [a / b for a, b in zip(above, below, strict=True)]


def private_mb(pid):
    """Anonymous and shared memory only: the pages of a mapped file are the kernel's to drop."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(int(status.split(kind)[1].split()[0]) for kind in ("RssAnon:", "RssShmem:")) * 1024 / 1e6
