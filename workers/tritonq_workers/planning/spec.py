"""The parts of a model's configuration that decide how it is called."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tritonq.core.tensors import DTYPES

Config = Mapping[str, Any]
"""A model configuration in Triton's JSON form."""
PROMPT = "text_input"
_PER_ROW_BATCH_INPUTS = ("BATCH_ITEM_SHAPE", "BATCH_ITEM_SHAPE_FLATTEN")
_TENSORRT_LLM_INPUTS = (
    {"input_ids", "input_lengths", "request_output_len"},  # The engine backend.
    {PROMPT, "max_tokens", "bad_words", "stop_words"},  # The BLS model, which passes its batch to the engine.
)


@dataclass(frozen=True)
class TensorSpec:
    name: str
    datatype: str
    dims: tuple[int, ...]
    """Without the batch axis. -1 is any size."""
    optional: bool = False
    is_shape_tensor: bool = False

    def fits(self, shape: tuple[int, ...]) -> bool:
        return shape == self.dims or (
            len(shape) == len(self.dims) and all(d in (-1, n) for d, n in zip(self.dims, shape, strict=True))
        )

    @property
    def fixed_bytes(self) -> int:
        """The bytes of one row, or 0 if they can vary."""
        varies = self.datatype == "BYTES" or -1 in self.dims or self.is_shape_tensor
        return 0 if varies else math.prod(self.dims) * DTYPES[self.datatype].itemsize

    def as_config(self) -> dict[str, Any]:
        """Returns the tensor as Triton's JSON form has it, where 64-bit numbers are strings."""
        data_type = f"TYPE_{self.datatype.replace('BYTES', 'STRING')}"
        config = {"name": self.name, "data_type": data_type, "dims": [str(dim) for dim in self.dims]}
        return config | ({"optional": True} if self.optional else {})

    def __str__(self) -> str:
        return f"{self.name!r} ({self.datatype} {list(self.dims)}{', optional' if self.optional else ''})"


@dataclass(frozen=True)
class ModelSpec:
    name: str
    version: str
    max_batch_size: int
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    instances: int = 1
    merges_requests: bool = False
    """Triton may run two of our requests as one batch, so one can fail for the other's row."""
    dynamic_batching: bool = False
    """The model, or every step of an ensemble, declares that requests may be joined along axis 0."""
    one_row_requests: bool = False
    """The model would misread or refuse a request of several rows."""
    decoupled: bool = False
    sequence_slots: int = 0
    """How many sequences one replica runs at once. 0 for a stateless model."""
    sequence_id_type: str | None = None
    """The type of correlation id that a stateful model reads, if it reads one."""
    alias: str = ""
    """In a view (see `view.py`), the name that jobs use."""
    wrapped: ModelSpec | None = None
    """In a view, the model as Triton has it."""

    @property
    def shown_name(self) -> str:
        return self.alias or self.name

    @property
    def takes_batches(self) -> bool:
        """Whether one request can hold several unrelated rows."""
        return self.max_batch_size > 1 and not (
            self.one_row_requests or self.decoupled or self.sequence_slots
        )

    @cached_property
    def takes_text(self) -> bool:
        return any(each.datatype == "BYTES" for each in self.inputs.values())

    @cached_property
    def has_even_batches(self) -> bool:
        """Whether equal batches have inputs of the same size, and outputs of the same shape."""
        outputs_vary = any(-1 in each.dims for each in self.outputs.values())
        return self.takes_batches and not (self.takes_text or outputs_vary)

    @cached_property
    def output_row_bytes(self) -> tuple[tuple[str, int], ...]:
        return tuple((name, each.fixed_bytes) for name, each in self.outputs.items())

    @classmethod
    def parse(cls, config: Config, version: str, steps: Sequence[ModelSpec] = ()) -> ModelSpec:
        """An ensemble is stateful, merges requests or takes single rows if any of its `steps` does."""
        max_batch_size = int(config.get("max_batch_size", 0))
        groups = config.get("instance_group", ())
        instances = sum(group.get("count", 1) * max(1, len(group.get("gpus", ()))) for group in groups)
        slots, sequence_id_type = _sequences(config.get("sequence_batching"), max_batch_size)
        stateful = [step for step in steps if step.sequence_slots]
        return cls(
            name=config["name"],
            version=version,
            max_batch_size=max_batch_size,
            inputs=_tensors(config.get("input", ())),
            outputs=_tensors(config.get("output", ())),
            instances=max(1, instances, sum(step.instances for step in steps)),
            merges_requests="dynamic_batching" in config
            or "sequence_batching" in config
            or any(step.merges_requests for step in steps),
            dynamic_batching="dynamic_batching" in config
            or (bool(steps) and all(step.dynamic_batching for step in steps)),
            one_row_requests=_takes_one_row(config, steps),
            decoupled=_is_decoupled(config),
            sequence_slots=min((step.sequence_slots for step in stateful), default=slots * instances),
            sequence_id_type=next(
                (step.sequence_id_type for step in stateful if step.sequence_id_type), sequence_id_type
            ),
        )


def step_models(config: Config) -> list[tuple[str, str]]:
    """Returns the name and version (empty for the latest) of each model in an ensemble."""
    steps = config.get("ensemble_scheduling", {}).get("step", ())
    versions = [(step["model_name"], int(step.get("model_version", 0))) for step in steps]
    return list(dict.fromkeys((name, str(version) if version > 0 else "") for name, version in versions))


def _is_decoupled(config: Config) -> bool:
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))


def _takes_one_row(config: Config, steps: Sequence[ModelSpec]) -> bool:
    inputs, inherited = _tensors(config.get("input", ())), any(step.one_row_requests for step in steps)
    if not config.get("max_batch_size"):
        # With no batch axis, only prompts are known to be rows. TensorRT-LLM's LLM API reads just the first.
        is_llm_api = any(name.startswith("sampling_param_") for name in inputs)
        is_vllm = "sampling_parameters" in inputs and _is_decoupled(config)
        return PROMPT in inputs and (inherited or is_llm_api or is_vllm)
    # The other kinds of batch input count a whole request as one item.
    counts_requests = any(
        each.get("kind") not in _PER_ROW_BATCH_INPUTS for each in config.get("batch_input", ())
    )
    is_tensorrt_llm = any(names <= inputs.keys() for names in _TENSORRT_LLM_INPUTS)
    has_shape_tensor = any(each.is_shape_tensor for each in inputs.values())
    return inherited or counts_requests or is_tensorrt_llm or has_shape_tensor


def _datatype(config_type: str) -> str:
    return config_type.removeprefix("TYPE_").replace("STRING", "BYTES")


def _tensors(tensors: Sequence[Config]) -> dict[str, TensorSpec]:
    return {
        tensor["name"]: TensorSpec(
            tensor["name"],
            _datatype(tensor["data_type"]),
            tuple(int(dim) for dim in tensor.get("dims", ())),
            tensor.get("optional", False),
            tensor.get("is_shape_tensor", False),
        )
        for tensor in tensors
    }


def _sequences(batching: Config | None, max_batch_size: int) -> tuple[int, str | None]:
    """Returns the slots of one instance, and the type of its correlation ids."""
    # An iterative sequence is the scheduler's own business: its callers send plain requests.
    if batching is None or batching.get("iterative_sequence"):
        return 0, None
    controls = [control for each in batching.get("control_input", ()) for control in each.get("control", ())]
    id_types = [_datatype(c["data_type"]) for c in controls if c.get("kind") == "CONTROL_SEQUENCE_CORRID"]
    slots = batching.get("oldest", {}).get("max_candidate_sequences") or max(1, max_batch_size)
    return slots, next(iter(id_types), None)
