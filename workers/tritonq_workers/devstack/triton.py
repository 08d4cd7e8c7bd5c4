"""A real Triton on loopback."""

import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from tritonq_workers.devstack import StackError
from tritonq_workers.devstack.cache import say
from tritonq_workers.devstack.ports import LOOPBACK, accepts, free_port
from tritonq_workers.devstack.process import Process
from tritonq_workers.devstack.settings import StackSettings, on_path
from tritonq_workers.devstack.triton_wheel import install_triton

# A line of level E from Triton, or from the library that parses config.pbtxt.
_LOGGED_ERROR = re.compile(r'(?:E\d{4} \S+ \d+ \S+|\[libprotobuf ERROR \S+)\] "?(.*?)"?')
FULL_TRITON = "NVIDIA's wheel serves only Python and ONNX models: put a full tritonserver on PATH."
_REMEDIES = {
    "No module named": "List the models' packages in requirements.txt, at the top of the model repository.",
    "backend library": FULL_TRITON,
    "no GPUs are available": "Take KIND_GPU out of the model's instance_group, so that it runs on the CPU.",
}


def own_tritonserver() -> Path | None:
    """Returns the user's own Triton, which is preferred to NVIDIA's wheel."""
    return StackSettings.load().tritonserver or on_path("tritonserver")


class TritonServer(Process):
    """Serves the repository `models`. `packages` are requirement lines for its Python models."""

    # Triton finalizes its models at once on SIGTERM, and then idles for two seconds.
    grace = 0.5

    def __init__(
        self,
        models: Path,
        folder: Path,
        *,
        host: str = LOOPBACK,
        port: int | None = None,
        args: Sequence[str] = (),
        packages: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.host, self.port, self.http_port = host, port or free_port(), free_port()
        self.url = f"{host}:{self.port}"
        self.http_url = f"http://{host}:{self.http_port}"
        log = Path(folder) / f"triton-{host}-{self.port}.log"
        super().__init__("Triton", log, [(host, self.port), (host, self.http_port)])
        self._shared_memory = f"tritonq_{secrets.token_hex(8)}_"
        self.leftovers = f"/dev/shm/{self._shared_memory}"
        self._models, self._args, self._packages = Path(models).absolute(), args, packages
        self._env = env or {}

    def _command(self) -> tuple[Sequence[str], Mapping[str, str]]:
        options = [
            f"--model-repository={self._models}",
            f"--grpc-address={self.host}",
            f"--grpc-port={self.port}",
            f"--http-address={self.host}",
            f"--http-port={self.http_port}",
            "--allow-metrics=false",
            f"--backend-config=python,shm-region-prefix-name={self._shared_memory}",
            *map(str, self._args),
        ]
        # Without this, models leave __pycache__ folders in the user's repository.
        env = {"PYTHONDONTWRITEBYTECODE": "1", **self._env}
        if own := own_tritonserver():
            if self._packages:
                say(f"{own} has a Python of its own: install the models' packages there.")
            return [str(own), *options], env
        installed = install_triton(self._packages)
        return [*installed.command, *options], installed.env | env

    def launch(self) -> None:
        if not self._models.is_dir():
            raise StackError(f"the model repository {self._models} is not a folder")
        super().launch()

    def _ready(self) -> bool:
        # Triton opens its ports after it has loaded the models, and exits if one of them fails.
        return accepts(self.host, self.http_port) and accepts(self.host, self.port)

    def _cause(self, lines: list[str]) -> list[str]:
        errors = [match[1] for line in lines if (match := _LOGGED_ERROR.fullmatch(line))]
        # With no GPU, every start logs this harmless error.
        errors = [error for error in errors if "CudaDriverHelper" not in error]
        text = "\n".join(errors[-5:]).replace("\\n", "\n").replace('\\"', '"')
        cause = [line for line in text.splitlines() if line and "<frozen importlib" not in line]
        cause += [remedy for symptom, remedy in _REMEDIES.items() if symptom in text]
        return cause or super()._cause(lines)
