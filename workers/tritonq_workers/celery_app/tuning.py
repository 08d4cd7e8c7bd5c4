"""Settings of the worker's process that cut its CPU time."""

import contextlib
import ctypes
import os
import platform
import sys

from tritonq.core.settings import MIB


def use_batch_scheduling() -> None:
    """Stops our threads from preempting Triton, Redis or each other whenever a chunk wakes them.

    Call it before starting any thread or child, since they inherit it. Our share of CPU stays the same.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def keep_freed_memory() -> None:
    """Makes glibc reuse freed buffers. By default it unmaps each, and the next one costs page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, most_arenas = -1, -3, -8
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 8 * MIB)
        libc.mallopt(trim_threshold, 64 * MIB)
        libc.mallopt(most_arenas, 2)  # Otherwise each thread would keep its own 64 MiB.
