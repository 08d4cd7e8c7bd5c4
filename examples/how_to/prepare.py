"""Downloads the examples' models into a Triton model repository.

python prepare.py FOLDER [minilm] [ms_marco] [resnet18] [llm]
"""

import json
import shutil
import sys
from pathlib import Path

import graphs
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

# Triton reads the tensors from an ONNX file. Without this it would take batches of 4.
BATCHES = "max_batch_size: 32\ninstance_group [{ count: 1 }]\n"
LABELS = 'output [{ name: "probabilities" label_filename: "labels.txt" }]\n'
LIKE_VLLM = """backend: "python"
model_transaction_policy { decoupled: true }
input [
  { name: "text_input" data_type: TYPE_STRING dims: [1] },
  { name: "stream" data_type: TYPE_BOOL dims: [1] optional: true },
  { name: "sampling_parameters" data_type: TYPE_STRING dims: [1] optional: true }
]
output [{ name: "text_output" data_type: TYPE_STRING dims: [-1] }]
"""


def minilm(version):
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), version / "model.onnx")
    return BATCHES


def ms_marco(version):
    weights = load_file(hf_hub_download("cross-encoder/ms-marco-MiniLM-L6-v2", "model.safetensors"))
    graphs.bert_classifier(weights, version / "model.onnx")
    return BATCHES


def resnet18(version):
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    graphs.resnet18(weights, version / "model.onnx")
    # That model comes without the names of ImageNet's classes.
    names = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())["id2label"]
    (version.parent / "labels.txt").write_text("".join(f"{names[str(n)]}\n" for n in range(1000)))
    return BATCHES + LABELS


def llm(version):
    for name in ("model.safetensors", "tokenizer.json"):
        shutil.copyfile(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), version / name)
    shutil.copyfile(Path(__file__).with_name("llm_model.py"), version / "model.py")
    (version.parents[1] / "requirements.txt").write_text("safetensors\ntokenizers<1\n")
    return LIKE_VLLM


if __name__ == "__main__":
    models = {add.__name__: add for add in (minilm, ms_marco, resnet18, llm)}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(models):
        sys.exit(__doc__)
    for name in sys.argv[2:] or models:
        version = Path(sys.argv[1], name, "1")
        version.mkdir(parents=True, exist_ok=True)
        (version.parent / "config.pbtxt").write_text(models[name](version))
