"""A model repository in which `minilm` takes text, because Triton itself tokenizes and pools."""

import shutil
from pathlib import Path

from tritonq_workers.devstack.demo.repository import TOKENIZER, WEIGHTS, download

PACKAGES = ("onnxruntime", "tokenizers<1")
_CONFIG = """backend: "python" max_batch_size: 32 instance_group [{ kind: KIND_CPU }]
dynamic_batching {}
input [{ name: "TEXT" data_type: TYPE_STRING dims: [1] }]
output [{ name: "EMBEDDING" data_type: TYPE_FP32 dims: [384] }]"""


def build_repository(folder):
    version = folder / "minilm" / "1"
    if not version.exists():
        version.mkdir(parents=True)
        (version.parent / "config.pbtxt").write_text(_CONFIG)
        shutil.copyfile(Path(__file__).with_name("text_model.py"), version / "model.py")
        for name in (WEIGHTS, TOKENIZER):
            (version / Path(name).name).symlink_to(download(name))
    return folder
