"""NVIDIA's own build of Triton, taken from its wheel, and a Python for the models that it serves."""

import os
import platform
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tritonq_workers.devstack import StackError
from tritonq_workers.devstack.cache import install_once, say
from tritonq_workers.devstack.child import Child
from tritonq_workers.devstack.conda import conda_prefix

_WHEEL = "nvidia-pytriton==0.7.0"
_PYTHON = "3.12"
# With NumPy 2 this Triton answers with tensors of the right shape and no bytes, and reports no error.
_NUMPY = "numpy<2"
_ONNX_BACKEND = Path(__file__).with_name("onnx_backend.py")


@dataclass(frozen=True)
class InstalledTriton:
    command: list[str]
    env: dict[str, str]


def install_triton(packages: Sequence[str]) -> InstalledTriton:
    """Installs Triton so that its Python models can import `packages` (lines of a requirements file)."""
    check_platform(platform.system(), platform.machine(), platform.libc_ver()[1])
    python = conda_prefix("python", f"python={_PYTHON}", "pip")
    wheel = install_once("triton", [_WHEEL, python.name], lambda folder: _unpack(python, folder))
    wanted = [_NUMPY, *packages]
    models = install_once("model-packages", [python.name, *wanted], lambda it: _make_venv(python, wanted, it))
    server = wheel / "pytriton" / "tritonserver"
    sources = [wheel.name, _ONNX_BACKEND.read_text(encoding="utf-8")]
    backends = install_once("backends", sources, lambda folder: _gather_backends(server, folder))
    return InstalledTriton(
        command=[f"{server}/bin/tritonserver", f"--backend-directory={backends}"],
        env={
            # The process that runs a model takes its packages from the first python3 on PATH.
            "PATH": _ahead_of("PATH", models / "bin"),
            "LD_LIBRARY_PATH": _ahead_of("LD_LIBRARY_PATH", wheel / "nvidia_pytriton.libs"),
            "PYTHONPATH": "",
            "PYTHONHOME": "",
        },
    )


def check_platform(system: str, machine: str, glibc: str) -> None:
    recent = tuple(int(part) for part in glibc.split(".") if part.isdecimal()) >= (2, 35)
    if system != "Linux" or machine not in ("x86_64", "aarch64") or not recent:
        raise StackError(
            "NVIDIA's Triton wheel needs Linux on x86_64 or aarch64 with glibc 2.35 or newer, and this is "
            f"{system} on {machine} with {f'glibc {glibc}' if glibc else 'no glibc'}. Run Triton elsewhere, "
            "such as in NVIDIA's container, and set TRITONQ_TRITON_URL to its host:port"
        )


def _unpack(python: Path, folder: Path) -> None:
    _pip(python, _WHEEL, "install", "--no-deps", "--no-compile", f"--target={folder}", _WHEEL)
    server = folder / "pytriton" / "tritonserver"
    stub = server / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
    shutil.copy(stub, server / "backends" / "python")
    # Link only this library, since the others in its folder would shadow the system's own.
    library = f"libpython{_PYTHON}.so.1.0"
    (folder / "nvidia_pytriton.libs" / library).symlink_to(python / "lib" / library)


def _gather_backends(server: Path, folder: Path) -> None:
    (folder / "python").symlink_to(server / "backends" / "python")
    (folder / "onnxruntime").mkdir()
    shutil.copyfile(_ONNX_BACKEND, folder / "onnxruntime" / "model.py")


def _make_venv(python: Path, packages: Sequence[str], folder: Path) -> None:
    subprocess.run([python / "bin" / "python", "-I", "-m", "venv", "--without-pip", folder], check=True)
    requirements = folder / "requirements.txt"
    requirements.write_text("\n".join(packages), encoding="utf-8")
    _pip(python, "the models' packages", f"--python={folder}/bin/python", "install", "-r", str(requirements))


def _pip(python: Path, what: str, *arguments: str) -> None:
    command: list[str | Path] = [python / "bin" / "python", "-I", "-m", "pip", "--no-input", *arguments]
    env = {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_USER": "0", "PYTHONPATH": ""}
    lines = []
    with Child(command, env, stdout=subprocess.PIPE) as pip:
        for printed in pip.process.stdout or ():
            line = printed.decode(errors="replace").strip()
            lines.append(line)
            if line.startswith(("Downloading", "Using cached")) and ".metadata" not in line:
                say(f"  {line}")
        pip.process.wait()
    if pip.process.returncode:
        cause = "\n  ".join(list(filter(None, lines))[-8:])
        raise StackError(
            f"pip cannot install {what}:\n  {cause}\n"
            "Check the package names, the network and pip's configuration, and run again"
        )


def _ahead_of(variable: str, folder: Path) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
