"""A script: `conda_installer.py CHANNEL DOWNLOADS PREFIX SPEC...`. It prints the cause if it fails.

rattler runs in a process of its own, so that an interrupt ends it at once, and so that its threads and its
event loop never meet the caller's.
"""

import asyncio
import os
import sys
from pathlib import Path


async def install(channel: str, downloads: str, prefix: str, *specs: str) -> None:
    import rattler

    bars = sys.stderr.isatty()
    records = await rattler.solve(
        [channel],
        specs,
        gateway=rattler.Gateway(cache_dir=Path(downloads, "index"), show_progress=bars),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=Path(downloads, "packages"), show_progress=bars)


if __name__ == "__main__":
    try:
        asyncio.run(install(*sys.argv[1:]))
    except Exception as error:  # rattler's errors share no base class.
        print(error, flush=True)
        os._exit(1)
    # rattler's threads are still winding down, and can crash an interpreter that is being finalized.
    os._exit(0)
