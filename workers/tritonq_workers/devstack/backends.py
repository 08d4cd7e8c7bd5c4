"""Which models of a repository the local Triton can serve, and what it needs for them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritonq_workers.devstack import StackError
from tritonq_workers.devstack.cache import say
from tritonq_workers.devstack.repository import model_names, model_packages
from tritonq_workers.devstack.triton import FULL_TRITON, own_tritonserver

_ONNX = "onnxruntime"
_IN_WHEEL = ("python", _ONNX, "ensemble")
_BY_PLATFORM = {"pytorch_libtorch": "pytorch", "tensorrt_plan": "tensorrt", "onnxruntime_onnx": _ONNX}
_BY_FILE = {
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.plan": "tensorrt",
    "model.onnx": _ONNX,
    "model.xml": "openvino",
    "model.pt": "pytorch",
}
"""How Triton infers a backend from a version's files, in the order in which it tries them."""


@dataclass(frozen=True)
class Served:
    names: list[str]
    packages: list[str]
    args: list[str]
    """Make Triton load these models, and let `tritonq models load` reload an edited one."""


def served_models(repository: Path) -> Served:
    """Leaves out the models whose backend is missing, and names each on standard error."""
    names, packages = model_names(repository), model_packages(repository)
    skipped: dict[str, str] = {}
    if not own_tritonserver():
        configs = {name: _read_config(repository / name) for name in names}
        backends = {name: _backend(repository / name, config) for name, config in configs.items()}
        skipped = _skipped(configs, backends)
        if _ONNX in backends.values() and not any(line.startswith(_ONNX) for line in packages):
            packages.append(_ONNX)
    reasons = [f"model {name!r} {reason}" for name, reason in skipped.items()]
    if len(skipped) == len(names):
        raise StackError(f"no model of {repository} can be served: {'; '.join(reasons)}. {FULL_TRITON}")
    for reason in reasons:
        say(f"Skipped: {reason}. {FULL_TRITON}")
    names = [name for name in names if name not in skipped]
    loads = [f"--load-model={name}" for name in (names if skipped else ["*"])]
    return Served(names, packages, ["--model-control-mode=explicit", *loads])


def _skipped(configs: dict[str, Any], backends: dict[str, str]) -> dict[str, str]:
    skipped = {name: f"needs the backend {b!r}" for name, b in backends.items() if b not in _IN_WHEEL}
    while ensembles := {
        name: f"has the skipped step {step.model_name!r}"
        for name, config in configs.items()
        for step in config.ensemble_scheduling.step
        if step.model_name in skipped and name not in skipped
    }:
        skipped |= ensembles
    return skipped


def _read_config(folder: Path) -> Any:
    # These come with an extra, whose absence `tritonq up` reports in its own words.
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    try:
        return text_format.Parse((folder / "config.pbtxt").read_bytes(), ModelConfig())
    except FileNotFoundError:
        return ModelConfig()
    except (OSError, UnicodeDecodeError, text_format.ParseError):
        return ModelConfig(backend="python")  # Triton loads it, and so says what is wrong with the file.


def _backend(folder: Path, config: Any) -> str:
    if named := config.backend or _BY_PLATFORM.get(config.platform, config.platform.partition("_")[0]):
        return str(named)
    files = {config.default_model_filename} - {""} or {file.name for file in folder.glob("[0-9]*/*")}
    return next((backend for file, backend in _BY_FILE.items() if file in files), "python")
