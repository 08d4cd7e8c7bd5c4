"""Settings of the worker's process that cut its CPU time."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import sys

from tritonq.core.settings import MIB


def take_turns_on_cores() -> None:
    """A chunk wakes several threads. Each would push Triton, Redis or its own waker off a busy core.

    Threads and children inherit this, so it comes before any is started. The share of CPU stays the same.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def keep_freed_memory() -> None:
    """glibc would give each block's buffer back to the kernel, and fault the next one in page by page."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, most_arenas = -1, -3, -8
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 8 * MIB)
        libc.mallopt(trim_threshold, 16 * MIB)
        libc.mallopt(most_arenas, 2)  # Or each thread would keep that much.
