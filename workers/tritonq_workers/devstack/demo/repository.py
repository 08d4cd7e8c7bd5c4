"""Serves the plain ONNX file of all-MiniLM-L6-v2, and puts a processor in front of it as `minilm`."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from tritonq_workers.devstack import StackError
from tritonq_workers.devstack.cache import say

HUB_MODEL, WEIGHTS, TOKENIZER = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "tokenizer.json"
TRITON_MODEL = "minilm_onnx"
# Triton reads the tensors from the file. One instance already uses every core.
_CONFIG = "max_batch_size: 32\ninstance_group [{ count: 1 }]\n"


def build_repository(folder: Path) -> Path:
    version = folder / TRITON_MODEL / "1"
    version.mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text(_CONFIG)
    (version / "model.onnx").symlink_to(download(WEIGHTS))
    return folder


def worker_env() -> dict[str, str]:
    minilm = {
        "triton_model": TRITON_MODEL,
        "processor": f"{__package__}.embed:Embed",
        "processor_args": {"tokenizer": str(download(TOKENIZER))},
    }
    return {"TRITONQ_MODELS": json.dumps({"minilm": minilm})}


def download(name: str) -> Path:
    if isinstance(cached := try_to_load_from_cache(HUB_MODEL, name), str):
        return Path(cached).absolute()
    say(f"Downloading {name} of {HUB_MODEL} (once) ...")
    try:
        return Path(hf_hub_download(HUB_MODEL, name)).absolute()
    except Exception as error:  # The hub's errors come from several HTTP libraries.
        raise StackError(
            f"cannot download {name} of {HUB_MODEL} from Hugging Face: {error}\n"
            "Check the network and HTTPS_PROXY, or name a mirror in HF_ENDPOINT"
        ) from None
