"""Configurations of models as people write them, whose rows tritonq cannot take for granted."""

from tests.models import config, tensor

DYNAMIC = "dynamic_batching {}"
_COUNTS_ELEMENTS = """batch_input [
    { kind: BATCH_ELEMENT_COUNT target_name: "LENGTHS" data_type: TYPE_FP32 source_input: "X" } ]"""


def by_request(mode, max_batch_size, more="", dims=(2,)):
    more += f' parameters {{ key: "mode" value {{ string_value: "{mode}" }} }}'
    x = tensor("X", "FP32", list(dims))
    if mode == "normalize":
        x, more = x.replace("}", "allow_ragged_batch: true }"), more + _COUNTS_ELEMENTS
    return "by_request.py", config(max_batch_size, [x], [tensor("Y", "FP32", list(dims))], more)


def ensemble(step, max_batch_size, dims=(2,)):
    return (
        None,
        f"""platform: "ensemble" max_batch_size: {max_batch_size}
        input [ {tensor("X", "FP32", list(dims))} ] output [ {tensor("Y", "FP32", list(dims))} ]
        ensemble_scheduling {{ step [ {{ model_name: "{step}" model_version: -1
            input_map {{ key: "X" value: "X" }} output_map {{ key: "Y" value: "Y" }} }} ] }}""",
    )


def _text_model(prompt_dims, sampling, more=""):
    inputs = [tensor("text_input", "BYTES", prompt_dims), *sampling]
    return "llm.py", config(0, inputs, [tensor("text_output", "BYTES", [-1])], more)


_DECOUPLED = "model_transaction_policy { decoupled: true }"
_LLM_API = [
    tensor("streaming", "BOOL", [1], optional=True),
    tensor("sampling_param_max_tokens", "INT32", [1], optional=True),
    tensor("sampling_param_stop", "BYTES", [-1], optional=True),
]
_VLLM = [tensor("stream", "BOOL", [1], True), tensor("sampling_parameters", "BYTES", [1], True)]
_ENGINE = [
    '{ name: "input_ids" data_type: TYPE_INT32 dims: [-1] allow_ragged_batch: true optional: true }',
    '{ name: "input_lengths" data_type: TYPE_INT32 dims: [1] reshape { shape: [] } }',
    tensor("request_output_len", "INT32", [1]),
]
LLMS = {
    "llm_api": _text_model([-1], _LLM_API),
    "llm_api_decoupled": _text_model([-1], _LLM_API, _DECOUPLED),
    "vllm": _text_model([1], _VLLM, _DECOUPLED),
    "engine": ("llm.py", config(64, _ENGINE, [tensor("output_ids", "INT32", [-1, -1])], DYNAMIC)),
}
