"""The Triton models that the tests run, and a way to lay them out as a model repository."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
TYPES = ["BOOL", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"]
TYPES += ["FP16", "FP32", "FP64", "BF16", "BYTES"]

# What puppet.py does with a row whose first value is one of these.
RAISES, REJECTS, KILLS_MODEL, KILLS_TRITON, UNAVAILABLE, WIDENS = -1.0, -2.0, -3.0, -4.0, -5.0, -9.0


def tensor(name, datatype, dims, optional=False):
    datatype = "STRING" if datatype == "BYTES" else datatype
    return (
        f'{{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {"optional: true" if optional else ""} }}'
    )


def config(max_batch_size, inputs, outputs, more="", instances=1):
    return f"""
        backend: "python" max_batch_size: {max_batch_size}
        input [ {", ".join(inputs)} ] output [ {", ".join(outputs)} ]
        instance_group [ {{ kind: KIND_CPU count: {instances} }} ] {more}
    """


def puppet(max_batch_size, more="", instances=1, dims=(-1,)):
    inputs, outputs = [tensor("X", "FP32", list(dims))], [tensor("Y", "FP32", list(dims))]
    return "puppet.py", config(max_batch_size, inputs, outputs, more, instances)


def sequence(mode, id_type=None, slots=4, idle=5.0):
    controls = [
        f'{{ name: "{name}" control [ {{ kind: CONTROL_SEQUENCE_{name} int32_false_true: [0, 1] }} ] }}'
        for name in ("START", "END")
    ]
    if id_type:
        controls.append(
            f'{{ name: "CORRID" control [ {{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_{id_type} }} ] }}'
        )
    more = f"""
        parameters {{ key: "mode" value {{ string_value: "{mode}" }} }}
        sequence_batching {{
            max_sequence_idle_microseconds: {int(idle * 1e6)}
            oldest {{ max_candidate_sequences: {slots} }} control_input [ {", ".join(controls)} ]
        }}
    """
    return "sequence.py", config(slots, [tensor("X", "INT32", [1])], [tensor("Y", "INT32", [1])], more)


def decoupled(max_batch_size):
    inputs, outputs = [tensor("COUNT", "INT32", [1])], [tensor("TOKEN", "INT32", [1])]
    return "counter.py", config(
        max_batch_size, inputs, outputs, "model_transaction_policy { decoupled: true }"
    )


def step(source, target):
    return f"""{{ model_name: "double" model_version: -1
        input_map {{ key: "X" value: "{source}" }} output_map {{ key: "Y" value: "{target}" }} }}"""


MODELS = {
    "double": puppet(64),
    "puppet": puppet(8, instances=2),
    "batcher": puppet(8, "dynamic_batching { max_queue_delay_microseconds: 20000 }"),
    "narrow": puppet(1, "dynamic_batching { default_queue_policy { max_queue_size: 1 } }"),
    "whole": puppet(0, dims=(-1, -1)),
    "echo": (
        "echo.py",
        config(
            8,
            [tensor(f"IN_{each}", each, [-1], optional=True) for each in TYPES],
            [tensor(f"OUT_{each}", each, [-1]) for each in TYPES],
        ),
    ),
    "text": (
        "text.py",
        config(
            4,
            [tensor("TEXT", "BYTES", [1]), tensor("TIMES", "INT32", [1]), tensor("END", "BYTES", [1], True)],
            [
                tensor("REPEATED", "BYTES", [1]),
                tensor("LENGTH", "INT32", [1]),
                tensor("LONGEST", "INT32", [1]),
            ],
        ),
    ),
    "scale": (
        "scale.py",
        config(0, [tensor("X", "FP32", [-1, 2]), tensor("BY", "FP32", [1])], [tensor("TOTAL", "FP32", [2])]),
    ),
    "plus_one": sequence("plus_one"),
    "running_sum": sequence("sum", "UINT64"),
    "adds_id": sequence("adds_id", "UINT64"),
    "named_sum": sequence("sum", "STRING", idle=0.3),
    "counter": decoupled(1),
    "whole_counter": decoupled(0),
    "quadruple": (
        None,
        f"""platform: "ensemble" max_batch_size: 64
        input [ {tensor("X", "FP32", [-1])} ] output [ {tensor("Y", "FP32", [-1])} ]
        ensemble_scheduling {{ step [ {step("X", "half")}, {step("half", "Y")} ] }}""",
    ),
}


def add_model(repository, name, model=None, version=1):
    """Version n of a puppet multiplies by n + 1."""
    source, text = model or MODELS[name]
    folder = repository / name / str(version)
    folder.mkdir(parents=True, exist_ok=True)
    if source:
        shutil.copy(HERE / source, folder / "model.py")
    (repository / name / "config.pbtxt").write_text(text)


def build_repository(repository, names=MODELS):
    for name in names:
        add_model(repository, name)
    return repository


@dataclass
class Journal:
    """The calls that reached a model. Pass `journal.parameters(...)` as a job's parameters."""

    path: Path

    def parameters(self, **more):
        return {"journal": str(self.path), **more}

    def calls(self):
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [json.loads(line) for line in lines]

    def rows(self):
        """The first value of each row sent, as often as it was sent."""
        return [row for call in self.calls() for row in call["rows"]]
