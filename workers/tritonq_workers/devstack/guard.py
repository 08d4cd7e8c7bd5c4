"""A script that kills a process group when its owner dies: `guard.py OWNER_PID [LEFTOVER_PREFIX]`.

The group's id arrives on standard input. PR_SET_PDEATHSIG cannot do this job: it fires when the starting
thread ends, and reaches no grandchild. Only the standard library is imported, so that it starts at once.
"""

import os
import select
import signal
import sys
from contextlib import suppress
from pathlib import Path


def guard(owner: int, leftovers: str | None = None) -> None:
    line = sys.stdin.readline()
    if not line:
        return
    # The pipe closes when the owner dies, unless a fork of the owner holds it too.
    while os.getppid() == owner and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    kill_group(int(line), leftovers)


def kill_group(group: int, leftovers: str | None) -> None:
    """Kill the group, and remove the files whose path starts with `leftovers`."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    if leftovers:
        for file in Path(leftovers).parent.glob(f"{Path(leftovers).name}*"):
            file.unlink(missing_ok=True)


if __name__ == "__main__":
    guard(int(sys.argv[1]), *sys.argv[2:])
