"""A child process, in a process group of its own, that cannot outlive us."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from tritonq_workers.devstack import guard

# The shell sends its process id to the guard before it runs the program, so the program is never unguarded.
_TELL_GUARD = ("/bin/sh", "-c", 'echo $$ >&0 && exec "$@" </dev/null', "sh")


class Child(AbstractContextManager["Child"]):
    """`env` overrides our variables. Files whose path starts with `leftovers` are deleted when it ends."""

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
        """SIGKILL the whole group. Later calls do nothing, since the group's id may have been reused."""
        if self._guard.returncode is None:
            with self._guard, self.process:
                guard.kill_group(self.process.pid, self._leftovers)
                self._guard.kill()

    def __exit__(self, *_: object) -> None:
        self.kill()
