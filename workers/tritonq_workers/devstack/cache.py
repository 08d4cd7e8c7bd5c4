"""Installs programs into the user's cache once. It is safe to interrupt, and to run in parallel."""

import fcntl
import hashlib
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tritonq_workers.devstack import StackError
from tritonq_workers.devstack.settings import StackSettings


def install_once(name: str, contents: Sequence[str], fill: Callable[[Path], None]) -> Path:
    """Returns the folder that holds `contents`. Calls `fill` to install them, unless that was done before.

    Installed programs hold their own absolute path, so the folder is filled in place, not renamed into
    place. A marker, written last, tells a whole folder from the remains of an interrupted install.
    """
    cache = StackSettings.load().cache_dir
    folder = cache / f"{name}-{hashlib.sha256(repr(list(contents)).encode()).hexdigest()[:10]}"
    marker = folder / ".installed"
    try:
        if marker.exists():
            return folder
        cache.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say(f"Waiting for another process that installs {name} ...")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not marker.exists():
                say(f"Installing {name} into {folder} (once) ...")
                began = time.monotonic()
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                try:
                    fill(folder)
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
                marker.touch()
                say(f"Installed {name} in {time.monotonic() - began:.0f} s.")
    except OSError as error:
        raise StackError(
            f"cannot install {name} into {cache}: {error.strerror or error}. "
            "Set TRITONQ_STACK_CACHE_DIR to a writable folder with 1 GB free"
        ) from None
    return folder


def say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
