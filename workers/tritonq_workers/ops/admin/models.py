"""Questions about one replica's models."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from tritonq.core.errors import InvalidInput
from tritonq_workers.ops.admin.asking import Declined, Row, check_known
from tritonq_workers.triton.failures import TritonError
from tritonq_workers.triton.inventory import LISTING_SECONDS
from tritonq_workers.triton.replica import Replica
from tritonq_workers.triton.transport import as_json


def index(replica: Replica) -> Iterator[Row]:
    """Lists the repository index, and the loaded models that it omits because they have no folder."""
    replica.inventory.ask_for_loaded(max_age=0).wait(LISTING_SECONDS)
    indexed = replica.ask("RepositoryIndex", LISTING_SECONDS).models
    rows = [(m.name, m.version, m.state.lower() or "not loaded", m.reason) for m in indexed]
    for name in replica.ready.keys() - {model.name for model in indexed}:
        rows += [(name, version, "ready", "not in the repository") for version in replica.ready[name]]
    for name, version, state, reason in sorted(rows, key=lambda row: (row[0], int(row[1] or 0))):
        yield {"model": name, "version": version, "state": state, "reason": reason}


def describe(replica: Replica, model: str, version: str) -> Iterator[Row]:
    check_known(replica, model)
    metadata = replica.ask("ModelMetadata", name=model, version=version)
    config = replica.ask("ModelConfig", name=model, version=version).config
    yield {
        "model": model,
        "versions": list(metadata.versions),
        "platform": metadata.platform,
        "max_batch_size": config.max_batch_size,
        "inputs": [_tensor(each) for each in metadata.inputs],
        "outputs": [_tensor(each) for each in metadata.outputs],
        "config": as_json(config),
    }


def statistics(replica: Replica, model: str, version: str) -> Iterator[Row]:
    if model:
        check_known(replica, model)
    for each in replica.ask("ModelStatistics", name=model, version=version).model_stats:
        times = each.inference_stats
        yield {
            "model": each.name,
            "version": each.version,
            "succeeded": times.success.count,
            "failed": times.fail.count,
            "rows": each.inference_count,
            "batches": each.execution_count,
            "queue_ms": _mean_ms(times.queue),
            "compute_ms": _mean_ms(times.compute_infer),
            "statistics": as_json(each),
        }


def load(replica: Replica, model: str, config: str | None, timeout: float) -> Iterator[Row]:
    check_known(replica, model)
    parameters = {"config": {"string_param": config}} if config else {}
    _control(replica, "RepositoryModelLoad", timeout, model_name=model, parameters=parameters)
    yield from (row for row in index(replica) if row["model"] == model)


def unload(replica: Replica, model: str, dependents: bool, timeout: float) -> Iterator[Row]:
    """Triton answers at once and unloads later, so this waits until the model's memory is free."""
    check_known(replica, model)
    give_up_at = time.monotonic() + timeout
    parameters = {"unload_dependents": {"bool_param": dependents}}
    _control(replica, "RepositoryModelUnload", timeout, model_name=model, parameters=parameters)
    while True:
        rows = [row for row in index(replica) if row["model"] == model]
        if all(row["state"] != "unloading" for row in rows):
            yield from rows
            return
        if time.monotonic() > give_up_at:
            raise Declined(f"still unloading after {timeout:g} s (--timeout), and it goes on")
        time.sleep(0.1)


def read_config(file: Path) -> str:
    """Reads a model configuration, in JSON or as `config.pbtxt`, and returns the JSON that Triton takes."""
    try:
        data = file.read_bytes()
        text = data.decode(json.detect_encoding(data))
        parser = json_format if text.lstrip().startswith("{") else text_format
        parsed = parser.Parse(text, model_config_pb2.ModelConfig())
    except OSError as error:
        raise InvalidInput(f"cannot read {file}: {error.strerror}") from None
    except (UnicodeDecodeError, json_format.ParseError, text_format.ParseError) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidInput(f"{file} is no model configuration, as JSON or config.pbtxt: {cause}") from None
    if not (config := as_json(parsed)):
        raise InvalidInput(f"{file} sets nothing: it must hold the model's whole configuration")
    return json.dumps(config)


def _control(replica: Replica, method: str, timeout: float, **fields: Any) -> None:
    try:
        replica.ask(method, timeout, **fields)
    except TritonError as error:
        if error.failure.status == "DEADLINE_EXCEEDED":
            raise Declined(f"not done after {timeout:g} s (--timeout), and it goes on") from None
        if error.failure.status == "UNAVAILABLE" and not error.failure.from_proxy:
            remedy = "this needs a Triton that runs with --model-control-mode=explicit"
            raise Declined(f"{error} ({remedy})") from None
        raise


def _tensor(tensor: Any) -> Row:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}


def _mean_ms(duration: Any) -> float | None:
    return round(duration.ns / duration.count / 1e6, 3) if duration.count else None
