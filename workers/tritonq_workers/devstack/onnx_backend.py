"""An ONNX backend for a Triton that has only the Python backend.

Triton runs this file as `backends/onnxruntime/model.py`, in the models' environment, which has no tritonq.
"""

import contextlib
import json
import os
from collections import defaultdict
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

# onnxruntime reads this as it loads. A local stack should report to nobody.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import triton_python_backend_utils as triton

try:
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
except ModuleNotFoundError:
    raise ImportError(
        "the stack had no ONNX model when it started: start it again to get onnxruntime"
    ) from None

Config = dict[str, Any]
Tensors = dict[str, Any]
_DEFAULT_MAX_BATCH_SIZE = 4
"""As in NVIDIA's ONNX backend, so that a repository behaves here as it will there."""
_FLOATS = {"float16": "FP16", "float": "FP32", "double": "FP64"}


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(editor: Any) -> Any:
        """Adds what the configuration leaves out, from the graph."""
        config = editor.as_dict()
        declared = {each["name"]: each for each in (*config["input"], *config["output"])}
        if config["input"] and config["output"] and all(map(_is_complete, declared.values())):
            return editor
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = _open(config, options)
        inputs = session.get_inputs()
        # Triton has no type for a sequence or a map, such as the probabilities of a scikit-learn classifier.
        outputs = [each for each in session.get_outputs() if each.type.startswith("tensor(")]
        if not config["max_batch_size"] and all(_may_batch(each, declared) for each in (*inputs, *outputs)):
            editor.set_max_batch_size(_DEFAULT_MAX_BATCH_SIZE)
        if "sequence_batching" in config:
            inputs = [each for each in inputs if each.name in declared]  # The others are control inputs.
        elif config["max_batch_size"] > 1:
            editor.set_dynamic_batching()
        for add, tensors in ((editor.add_input, inputs), (editor.add_output, outputs)):
            for tensor in tensors:
                add(_described(tensor, declared.get(tensor.name, {}), batched=config["max_batch_size"] > 0))
        return editor

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        options = onnxruntime.SessionOptions()
        # Redis and the workers share these cores: count only ours, and don't spin on them while idle.
        threads = config.get("parameters", {}).get("intra_op_thread_count", {}).get("string_value", 0)
        options.intra_op_num_threads = int(threads) or min(len(os.sched_getaffinity(0)), 8)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = _open(config, options)
        self.batched = config["max_batch_size"] > 0
        self.row_outputs = _row_outputs(self.session) if self.batched else set()
        inputs = [*self.session.get_inputs(), *self.session.get_overridable_initializers()]
        _check_names(config["input"], inputs, "input")
        _check_names(config["output"], self.session.get_outputs(), "output")
        self.input_ranks = {each.name: len(each.shape) for each in inputs}
        self.output_ranks = {
            each["name"]: self.batched + len(each["reshape"]["shape"] if "reshape" in each else each["dims"])
            for each in config["output"]
        }

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        alike = defaultdict(list)
        for number, (request, feed) in enumerate(zip(requests, feeds, strict=True)):
            shapes = frozenset((name, array.shape[1:]) for name, array in feed.items())
            alike[shapes, frozenset(request.requested_output_names() or self.output_ranks)].append(number)
        responses: dict[int, Any] = {}
        for (_, names), numbers in alike.items():
            responses.update(zip(numbers, self.respond([feeds[n] for n in numbers], [*names]), strict=True))
        return [responses[number] for number in range(len(requests))]

    def respond(self, feeds: list[Tensors], names: list[str]) -> list[Any]:
        """Runs requests as one call if their outputs are rows. If it fails, each runs for its own error."""
        if len(feeds) > 1 and self.row_outputs.issuperset(names):
            with contextlib.suppress(Exception):
                return [_response(answer) for answer in self.run_joined(feeds, names)]
        return [self.respond_alone(feed, names) for feed in feeds]

    def respond_alone(self, feed: Tensors, names: list[str]) -> Any:
        try:
            return _response(self.run(feed, names))
        except Exception as error:  # onnxruntime's errors share no base class.
            invalid = isinstance(error, InvalidArgument | UnicodeDecodeError)
            code = triton.TritonError.INVALID_ARG if invalid else triton.TritonError.INTERNAL
            return triton.InferenceResponse(error=triton.TritonError(str(error), code))

    def run_joined(self, feeds: list[Tensors], names: list[str]) -> list[Tensors]:
        starts = list(accumulate((len(next(iter(feed.values()))) for feed in feeds), initial=0))
        outputs = self.run({name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}, names)
        if any(len(array) != starts[-1] for array in outputs.values()):
            self.row_outputs.clear()  # The graph's names are wrong, and a later total might fit by chance.
            raise ValueError("the outputs cannot be divided among the requests")
        return [{name: array[a:b] for name, array in outputs.items()} for a, b in pairwise(starts)]

    def run(self, feed: Tensors, names: list[str]) -> Tensors:
        """Triton has no empty dims, so a scalar of the graph has dims [1] in the configuration."""
        given = {}
        for name, array in feed.items():
            if name in self.input_ranks:
                is_scalar = array.shape[self.input_ranks[name] :] == (1,)
                given[name] = _with_text(array[..., 0] if is_scalar else array, bytes.decode)
        return {
            name: _with_text(array[..., None] if array.ndim < self.output_ranks[name] else array, str.encode)
            for name, array in zip(names, self.session.run(names, given), strict=True)
        }


def _open(config: Config, options: Any) -> Any:
    path = Path(triton.get_model_dir(), config.get("default_model_filename") or "model.onnx")
    file = path / "model.onnx" if path.is_dir() else path  # A folder also holds the model's external weights.
    return onnxruntime.InferenceSession(str(file), options, ["CPUExecutionProvider"])


def _response(outputs: Tensors) -> Any:
    return triton.InferenceResponse([triton.Tensor(*each) for each in outputs.items()])


def _row_outputs(session: Any) -> set[str]:
    """Returns the outputs whose axis 0 has the name that the graph gives to axis 0 of all its inputs."""
    axes = {each.shape[0] if each.shape else None for each in session.get_inputs()}
    if len(axes) != 1 or not isinstance(axis := axes.pop(), str):
        return set()
    return {each.name for each in session.get_outputs() if each.shape[:1] == [axis]}


def _is_complete(tensor: Config) -> bool:
    return bool(tensor["dims"]) and tensor["data_type"] != "TYPE_INVALID"


def _may_batch(tensor: Any, declared: dict[str, Config]) -> bool:
    """Returns whether axis 0 can have any length, and is not among the dims that the configuration gives."""
    dims = declared.get(tensor.name, {}).get("dims", ())
    return len(dims) < len(tensor.shape) and not isinstance(tensor.shape[0], int)


def _described(tensor: Any, declared: Config, *, batched: bool) -> Config:
    element = tensor.type.removeprefix("tensor(").removesuffix(")")
    if not element.isalnum():
        raise ValueError(f"input {tensor.name!r} is a {tensor.type}, and Triton takes only tensors")
    dims = [size if isinstance(size, int) else -1 for size in tensor.shape[batched:]]
    return {
        "name": tensor.name,
        "data_type": f"TYPE_{_FLOATS.get(element, element.upper())}",
        "dims": declared.get("dims") or dims or [1],
    }


def _check_names(declared: list[Config], tensors: list[Any], kind: str) -> None:
    names = [tensor.name for tensor in tensors]
    for each in declared:
        if each["name"] not in names:
            raise ValueError(f"config.pbtxt has the {kind} {each['name']!r}, but the graph has only {names}")


def _with_text(array: Any, convert: Any) -> Any:
    """Converts each element of a BYTES tensor, since Triton has bytes where onnxruntime has str."""
    if not array.dtype.hasobject:
        return array
    return np.array([convert(each) for each in array.flat], object).reshape(array.shape)
