"""A child process, in a process group of its own, that cannot outlive us."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Self

from tritonq_workers.devstack import guard

# The child names itself to its guard before it becomes the program, so it is never unguarded.
_TELL_GUARD = ("/bin/sh", "-c", 'echo $$ >&0 && exec "$@" </dev/null', "sh")


class Child:
    """`env` is laid over our variables. Files whose path starts with `leftovers` end with the group."""

    def __init__(
        self,
        command: Sequence[str | Path],
        env: Mapping[str, str],
        *,
        stdout: IO[bytes] | int,
        stderr: int | None = subprocess.STDOUT,
        leftovers: str | None = None,
    ) -> None:
        self._leftovers = leftovers
        self._guard = subprocess.Popen(
            [sys.executable, "-IS", guard.__file__, str(os.getpid()), *filter(None, [leftovers])],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.process = subprocess.Popen(
            [*_TELL_GUARD, *command],
            env={**os.environ, **env},
            stdin=self._guard.stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )

    def kill(self) -> None:
        """SIGKILL the whole group. Only the first call does so, since the group's id may be given again."""
        if self._guard.returncode is None:
            with self._guard, self.process:
                guard.clear_away(self.process.pid, self._leftovers)
                self._guard.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
