"""Programs from conda-forge, installed through py-rattler: no conda and no root."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from tritonq_workers.devstack import StackError, conda_installer
from tritonq_workers.devstack.cache import install_once
from tritonq_workers.devstack.child import Child
from tritonq_workers.devstack.settings import StackSettings

_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]*@|(?<=/t/)[^/\s]+")


def conda_prefix(name: str, *specs: str) -> Path:
    """Returns a folder whose `bin` holds the packages that `specs` name."""
    return install_once(name, specs, lambda prefix: _install(specs, prefix))


def _install(specs: tuple[str, ...], prefix: Path) -> None:
    if find_spec("rattler") is None:
        raise StackError("the local stack needs the [all] extra: install tritonq again as tritonq[all]")
    settings = StackSettings.load()
    script = [sys.executable, "-P", conda_installer.__file__]
    arguments = [settings.conda_channel, str(settings.cache_dir / "downloads"), str(prefix), *specs]
    with Child([*script, *arguments], {}, stdout=subprocess.PIPE, stderr=None) as installer:
        printed, _ = installer.process.communicate()
    if installer.process.returncode:
        cause = _LOGIN_IN_URL.sub("***", printed.decode(errors="replace").strip())
        cause = cause or f"the installer ended with status {installer.process.returncode}"
        raise StackError(
            f"cannot download {', '.join(specs)}: {cause}\n"
            "Check the network and HTTPS_PROXY, name a mirror of conda-forge in TRITONQ_STACK_CONDA_CHANNEL, "
            "or put redis-server and tritonserver on PATH"
        )
