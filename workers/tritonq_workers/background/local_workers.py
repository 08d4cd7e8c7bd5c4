"""Tells the health probe which workers are alive on this host, even if they no longer talk to Redis.

Each holds a lock on a file of its own. A frozen process keeps its lock and a dead one loses it.
"""

import contextlib
import fcntl
import hashlib
import os
import tempfile
from pathlib import Path
from typing import IO

from tritonq_workers.settings import WorkerSettings


def register(settings: WorkerSettings, name: str) -> IO[bytes] | None:
    """Lists this process for as long as the returned file stays open. Returns None on a read-only host."""
    with contextlib.suppress(OSError):
        file = tempfile.NamedTemporaryFile(prefix=_prefix(settings), buffering=0)  # noqa: SIM115
        fcntl.lockf(file, fcntl.LOCK_EX)
        file.write(f"{os.getpid()} {name}".encode())
        return file
    return None


def alive(settings: WorkerSettings) -> list[tuple[int, str]]:
    """Returns the process id and name of each live worker."""
    found = []
    with contextlib.suppress(OSError):
        found = [_lock_holder(path) for path in Path(tempfile.gettempdir()).glob(f"{_prefix(settings)}*")]
    return sorted(filter(None, found))


def _lock_holder(path: Path) -> tuple[int, str] | None:
    with contextlib.suppress(OSError, ValueError), path.open() as file:
        pid, name = file.read().split(" ", 1)
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return int(pid), name
        path.unlink()  # A killed worker left it behind.
    return None


def _prefix(settings: WorkerSettings) -> str:
    deployment = f"{settings.redis}/{settings.redis.db}/{settings.namespace}"
    return f"tritonq-worker-{hashlib.sha256(deployment.encode()).hexdigest()[:12]}-"
