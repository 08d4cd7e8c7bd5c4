"""Questions about one replica itself."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tritonq.core.errors import InvalidInput
from tritonq.core.text import did_you_mean
from tritonq_workers.ops.admin.asking import Declined, Row, check_known, loaded_models
from tritonq_workers.triton.replica import Replica


def health(replica: Replica) -> Iterator[Row]:
    live, ready = replica.ask("ServerLive").live, replica.ask("ServerReady").ready
    loaded = loaded_models(replica)
    yield {"live": live, "ready": ready, "models_ready": None if loaded is None else len(loaded)}


def metadata(replica: Replica) -> Iterator[Row]:
    server = replica.ask("ServerMetadata")
    yield {"name": server.name, "version": server.version, "extensions": list(server.extensions)}


def trace(replica: Replica, model: str, changes: Mapping[str, str]) -> Iterator[Row]:
    """An empty value takes a model's setting back to the server's."""
    if model:
        check_known(replica, model)
    settings = replica.ask("TraceSetting", model_name=model).settings
    if changes:
        _check_names(changes, settings)
        wanted = {name: {"value": text.split(",") if text else []} for name, text in changes.items()}
        settings = replica.ask("TraceSetting", model_name=model, settings=wanted).settings
    yield {name: ",".join(settings[name].value) for name in sorted(settings)}


def log(replica: Replica, changes: Mapping[str, str]) -> Iterator[Row]:
    settings = replica.ask("LogSettings").settings
    if changes:
        _check_names(changes, settings)
        wanted = {name: _typed(name, text, _kind(settings[name])) for name, text in changes.items()}
        settings = replica.ask("LogSettings", settings=wanted).settings
    yield {name: getattr(settings[name], _kind(settings[name])) for name in sorted(settings)}


def shared_memory(replica: Replica) -> Iterator[Row]:
    for name, region in sorted(replica.ask("SystemSharedMemoryStatus").regions.items()):
        place = {"key": region.key, "offset": region.offset}
        yield {"kind": "system", "name": name, "bytes": region.byte_size, **place}
    for name, region in sorted(replica.ask("CudaSharedMemoryStatus").regions.items()):
        yield {"kind": "cuda", "name": name, "bytes": region.byte_size, "device": region.device_id}


def parse_changes(words: Sequence[str] | None) -> dict[str, str]:
    for word in words or ():
        if "=" not in word[1:] or not word.isprintable():
            raise InvalidInput(f"write a setting as NAME=VALUE, not {word!r}")
    return dict(word.split("=", 1) for word in words or ())


def _check_names(changes: Mapping[str, str], known: Mapping[str, Any]) -> None:
    """Triton passes over a name that it does not know."""
    for name in changes:
        if name not in list(known):
            hint = did_you_mean(name, known) or f" (it has {', '.join(sorted(known))})"
            raise Declined(f"it has no setting {name!r}{hint}")


def _kind(setting: Any) -> str:
    return str(setting.WhichOneof("parameter_choice"))


def _typed(name: str, text: str, kind: str) -> dict[str, bool | int | str]:
    if kind == "bool_param":
        if text.lower() not in ("true", "false"):
            raise Declined(f"{name} takes true or false, not {text!r}")
        return {kind: text.lower() == "true"}
    if kind == "uint32_param":
        if not (text.isdecimal() and len(text) < 10):
            raise Declined(f"{name} takes a small whole number, not {text!r}")
        return {kind: int(text)}
    return {kind: text}
