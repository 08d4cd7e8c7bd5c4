"""Runs selene, the Lua linter, on the Redis scripts. It comes from conda-forge unless it is on PATH."""

import shutil
import subprocess
import sys

from tritonq_workers.devstack.conda import conda_prefix

selene = shutil.which("selene") or conda_prefix("selene", "selene") / "bin/selene"
sys.exit(
    subprocess.call([selene, "--config=selene.toml", "../../producer/tritonq/store/lua"], cwd="configs/lua")
)
