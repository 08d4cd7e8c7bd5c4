"""The distribution, installed outside the checkout. `make check-install` runs the slow `check_*` ones."""

import subprocess
import sys
import zipfile

import pytest

from tests.acceptance.processes import ROOT, env_with

PIP = [sys.executable, "-m", "pip", "--quiet"]
SUBMIT_AND_FETCH = """
from importlib.metadata import distributions
from tritonq import Client

job = Client().submit("double", {"X": [[1.0, 2.0]]})
print(Client().job(job.id).result(timeout=60)["Y"].tolist())
print(*(each.name.lower() for each in distributions()))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def install(folder, *arguments):
    """The `bin` folder of a new environment."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    subprocess.run([*PIP, f"--python={folder}/bin/python", "install", "--no-compile", *arguments], check=True)
    return folder / "bin"


def run(command, folder, **variables):
    env = env_with(XDG_STATE_HOME=folder, **variables)
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_the_wheel_holds_every_file_of_both_packages(wheel):
    sources = {
        str(file.relative_to(root))
        for root in (ROOT / "producer", ROOT / "workers")
        for file in root.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == sources


@pytest.mark.timeout(600)
def test_the_base_install_submits_and_fetches_and_holds_no_grpc(wheel, shared, tmp_path):
    programs = install(tmp_path / "base", "-c", ROOT / "constraints.txt", wheel)
    ran = run([programs / "python", "-c", SUBMIT_AND_FETCH], tmp_path, **shared.env())
    assert ran.returncode == 0, ran.stderr
    result, installed = ran.stdout.splitlines()
    assert result == "[[2.0, 4.0]]"
    assert "numpy" in installed
    assert not [word for word in ("grpc", "protobuf", "cuda", "tritonclient") if word in installed]

    for command in ("demo", "up"):
        assert "tritonq[all]" in run([programs / "tritonq", command], tmp_path).stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def check_a_full_install_runs_the_demo_with_nothing_cached(source, wheel, tmp_path):
    # Older pips refuse a git URL with no host.
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    programs = install(tmp_path / "all", f"tritonq[all] @ {url}")
    ran = run([programs / "tritonq", "demo"], tmp_path, XDG_CACHE_HOME=tmp_path / "cache")
    assert ran.returncode == 0, ran.stderr
    assert "Installing triton" in ran.stderr
    assert "shutil.rmtree" in ran.stdout
