"""Configurations for the stand-ins of TensorRT-LLM and vLLM.

Names, types, dims and flags are those of TensorRT-LLM's `triton_backend/all_models` and of the tensors that
the vLLM backend adds to its configuration. All required inputs are here, and optional ones of each shape.
"""

from tests.models import config, tensor

_DECOUPLED = "model_transaction_policy { decoupled: true }"
_DYNAMIC = "dynamic_batching {}"
_RAGGED, _SCALAR = "allow_ragged_batch: true", "reshape { shape: [] }"


def _optional(name, datatype, dims=(1,), flag=""):
    return tensor(name, datatype, list(dims), optional=True).replace("}", flag + " }")


def _model(role, max_batch_size, inputs, outputs, more=""):
    more += f' parameters {{ key: "role" value {{ string_value: "{role}" }} }}'
    return "llm.py", config(max_batch_size, inputs, outputs, more)


_TEXT_OUTPUT = tensor("text_output", "BYTES", [-1])
_LLM_API = (
    [
        tensor("text_input", "BYTES", [-1]),
        _optional("streaming", "BOOL"),
        _optional("sampling_param_temperature", "FP32"),
        _optional("sampling_param_max_tokens", "INT32"),
        _optional("sampling_param_stop", "BYTES", [-1]),
        _optional("sampling_param_seed", "UINT64"),
        _optional("return_cumulative_logprob", "BOOL"),
    ],
    [_TEXT_OUTPUT, tensor("finish_reason", "BYTES", [-1]), tensor("cumulative_logprob", "FP32", [-1])],
)
_VLLM = (
    [
        tensor("text_input", "BYTES", [1]),
        _optional("image", "BYTES", [-1]),
        _optional("stream", "BOOL"),
        _optional("sampling_parameters", "BYTES"),
        _optional("return_num_input_tokens", "BOOL"),
    ],
    [_TEXT_OUTPUT, tensor("finish_reason", "BYTES", [-1]), tensor("num_input_tokens", "UINT32", [1])],
)
_ENGINE = (
    [
        _optional("input_ids", "INT32", [-1], _RAGGED),
        tensor("input_lengths", "INT32", [1]).replace("}", _SCALAR + " }"),
        tensor("request_output_len", "INT32", [1]).replace("}", _SCALAR + " }"),
        _optional("stop_words_list", "INT32", [2, -1], _RAGGED),
        _optional("beam_width", "INT32", flag=_SCALAR),
        _optional("streaming", "BOOL", flag=_SCALAR),
    ],
    [
        tensor("output_ids", "INT32", [-1, -1]),
        tensor("sequence_length", "INT32", [-1]),
        tensor("cum_log_probs", "FP32", [-1]),
    ],
)
_TEXT_FRONT = (
    [
        tensor("text_input", "BYTES", [1]),
        tensor("max_tokens", "INT32", [1]),
        _optional("bad_words", "BYTES", [-1]),
        _optional("stop_words", "BYTES", [-1]),
        _optional("beam_width", "INT32"),
    ],
    [_TEXT_OUTPUT],
)
"""The tensors that the BLS model and the ensemble have in common."""
_PREPROCESSING = (
    [
        tensor("QUERY", "BYTES", [1]),
        tensor("REQUEST_OUTPUT_LEN", "INT32", [1]),
        _optional("BAD_WORDS_DICT", "BYTES", [-1]),
        _optional("STOP_WORDS_DICT", "BYTES", [-1]),
    ],
    [
        tensor("INPUT_ID", "INT32", [-1]),
        tensor("REQUEST_INPUT_LEN", "INT32", [1]),
        tensor("REQUEST_OUTPUT_LEN", "INT32", [-1]),
    ],
)
_POSTPROCESSING = (
    [tensor("TOKENS_BATCH", "INT32", [-1, -1]), tensor("SEQUENCE_LENGTH", "INT32", [-1])],
    [tensor("OUTPUT", "BYTES", [-1])],
)


def _step(model, inputs, outputs):
    maps = [
        f'{kind}_map {{ key: "{own}" value: "{shared}" }}'
        for kind, names in (("input", inputs), ("output", outputs))
        for own, shared in names.items()
    ]
    return f'{{ model_name: "{model}" model_version: -1 {" ".join(maps)} }}'


def _ensemble(engine):
    words = {"BAD_WORDS_DICT": "bad_words", "STOP_WORDS_DICT": "stop_words"}
    lengths = {"input_lengths": "length", "request_output_len": "wanted"}
    steps = [
        _step(
            "preprocessing",
            {"QUERY": "text_input", "REQUEST_OUTPUT_LEN": "max_tokens", **words},
            {"INPUT_ID": "ids", "REQUEST_INPUT_LEN": "length", "REQUEST_OUTPUT_LEN": "wanted"},
        ),
        _step(
            engine,
            {"input_ids": "ids", "beam_width": "beam_width", **lengths},
            {"output_ids": "tokens", "sequence_length": "counts"},
        ),
        _step(
            "postprocessing",
            {"TOKENS_BATCH": "tokens", "SEQUENCE_LENGTH": "counts"},
            {"OUTPUT": "text_output"},
        ),
    ]
    inputs, outputs = map(", ".join, _TEXT_FRONT)
    return (
        None,
        f"""platform: "ensemble" max_batch_size: 64 input [ {inputs} ] output [ {outputs} ]
        ensemble_scheduling {{ step [ {", ".join(steps)} ] }}""",
    )


LLMS = {
    "llm_api": _model("llm_api", 0, *_LLM_API),
    "llm_api_decoupled": _model("llm_api", 0, *_LLM_API, _DECOUPLED),
    "vllm": _model("vllm", 0, *_VLLM, _DECOUPLED),
    "engine": _model("engine", 64, *_ENGINE, _DYNAMIC),
    "engine_decoupled": _model("engine", 64, *_ENGINE, _DYNAMIC + _DECOUPLED),
    "bls": _model("bls", 64, *_TEXT_FRONT),
    "preprocessing": _model("preprocessing", 64, *_PREPROCESSING),
    "postprocessing": _model("postprocessing", 64, *_POSTPROCESSING, _DYNAMIC),
    "llm_ensemble": _ensemble("engine"),
    "llm_ensemble_decoupled": _ensemble("engine_decoupled"),
}
