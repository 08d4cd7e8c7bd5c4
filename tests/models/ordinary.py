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
