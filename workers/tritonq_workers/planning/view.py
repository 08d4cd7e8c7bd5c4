"""A model as jobs see it: under the name that the settings give it, with its processor's tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tritonq_workers.planning.spec import ModelSpec, TensorSpec
from tritonq_workers.planning.validation import JobRejected
from tritonq_workers.settings import WorkerSettings


class Declaration(NamedTuple):
    """What a processor takes and gives. Where it declares no tensors, the Triton model's hold."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    has_postprocess: bool


def view_of(spec: ModelSpec, name: str, settings: WorkerSettings, declared: Declaration | None) -> ModelSpec:
    """Returns `spec` itself if jobs use the model as it is. Raises `JobRejected` if they cannot use it."""
    own = settings.models.get(name)
    if own is None or not (own.processor or own.pad or name != spec.name):
        return spec
    setting = "processor" if own.processor else "pad" if own.pad else "triton_model"
    if spec.sequence_slots or spec.decoupled:
        kind = "stateful" if spec.sequence_slots else "decoupled"
        raise misconfigured(name, f"Triton's model {spec.name!r} is {kind}, so it cannot have `{setting}`")
    view = spec
    if not spec.max_batch_size and (own.processor or own.pad):
        view = _with_batch_axis(spec, name, settings.declared_batch_size(name), setting)
    inputs, outputs = view.inputs, view.outputs
    if declared:
        inputs, outputs = declared.inputs or inputs, declared.outputs or outputs
        if not declared.has_postprocess:
            if unknown := sorted(outputs.keys() - spec.outputs.keys()):
                why = f"Triton's model {spec.name!r} has no output {unknown[0]!r}, so the processor needs a"
                raise misconfigured(name, f"{why} postprocess")
            outputs = {each: view.outputs[each] for each in outputs}
    return replace(view, inputs=inputs, outputs=outputs, alias=name, wrapped=spec)


def misconfigured(name: str, why: str) -> JobRejected:
    return JobRejected(f"{why}: correct [models.{name}] in the workers' settings", "model_error")


def per_row(tensors: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Returns the tensors of a model with no batch axis, whose first dim has been declared to be rows."""
    return {name: replace(each, dims=each.dims[1:]) for name, each in tensors.items()}


def _with_batch_axis(spec: ModelSpec, name: str, batch_size: int | None, setting: str) -> ModelSpec:
    if not (batch_size and all(each.dims[:1] == (-1,) for each in spec.inputs.values())):
        raise misconfigured(
            name,
            f"`{setting}` needs batches, but Triton's model {spec.name!r} has max_batch_size 0 (if each "
            "input's first dim is -1 and means rows, batch_size declares that)",
        )
    return replace(
        spec, max_batch_size=batch_size, inputs=per_row(spec.inputs), outputs=per_row(spec.outputs)
    )
