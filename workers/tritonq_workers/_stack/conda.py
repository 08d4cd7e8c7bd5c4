"""Programs from conda-forge, installed through py-rattler: no conda and no root."""

from __future__ import annotations

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tritonq_workers._stack.cache import install_once
from tritonq_workers._stack.errors import StackError
from tritonq_workers._stack.settings import StackSettings


def conda_prefix(name: str, *specs: str) -> Path:
    """A folder whose `bin` holds the packages that `specs` name."""

    def fill(prefix: Path) -> None:
        # The caller's thread may run an event loop already.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _install(specs, prefix)).result()

    return install_once(name, specs, fill)


async def _install(specs: tuple[str, ...], prefix: Path) -> None:
    try:
        import rattler  # Slow to import, and needed only once.
    except ModuleNotFoundError:
        raise StackError("the local stack needs the [all] extra: install tritonq[all]") from None

    settings = StackSettings.load()
    downloads = settings.cache_dir / "downloads"
    bars = sys.stderr.isatty()
    try:
        records = await rattler.solve(
            [settings.conda_channel],
            specs,
            gateway=rattler.Gateway(cache_dir=downloads / "index", show_progress=bars),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=bars)
    except Exception as error:  # rattler's errors share no base class.
        raise StackError(
            f"cannot download {', '.join(specs)} from conda-forge: {str(error).strip()}\n"
            "Check the network and HTTPS_PROXY, name a mirror in TRITONQ_STACK_CONDA_CHANNEL, "
            "or put redis-server and tritonserver on PATH"
        ) from None
