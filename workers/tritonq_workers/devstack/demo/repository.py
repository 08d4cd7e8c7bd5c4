"""Builds a Triton model repository that serves all-MiniLM-L6-v2 as `minilm`."""

import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from tritonq_workers.devstack import StackError
from tritonq_workers.devstack.cache import say

HUB_MODEL = "Xenova/all-MiniLM-L6-v2"
PACKAGES = ("onnxruntime", "tokenizers<1")


def build_repository(folder: Path) -> Path:
    """Add `minilm` to `folder`, and list `PACKAGES` in its requirements.txt."""
    here, version = Path(__file__).parent, folder / "minilm" / "1"
    version.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(here / "minilm.pbtxt", version.parent / "config.pbtxt")
    shutil.copyfile(here / "minilm_model.py", version / "model.py")
    for name in ("onnx/model.onnx", "tokenizer.json"):
        link = version / Path(name).name
        link.unlink(missing_ok=True)
        link.symlink_to(_download(name))
    (folder / "requirements.txt").write_text("".join(f"{package}\n" for package in PACKAGES))
    return folder


def _download(name: str) -> Path:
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
