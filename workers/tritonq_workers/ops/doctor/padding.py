"""Finds the models whose batches stay empty because their rows differ in shape."""

import json
from collections.abc import Iterator

from tritonq.store import catalog, metrics
from tritonq.store.connection import Connection
from tritonq_workers.ops.doctor.findings import Finding, warning
from tritonq_workers.settings import WorkerSettings

_FEWEST_SPLITS, _SPLIT_SHARE, _LOW_FILL = 20, 0.25, 0.5


def check_padding(settings: WorkerSettings, redis: Connection) -> Iterator[Finding]:
    models = {info.name: info for info in catalog.models(redis) if not settings.of_model(info.name).pad}
    for name, counts in metrics.totals(redis, models).items():
        is_split = counts["split_by_shape"] >= max(_FEWEST_SPLITS, _SPLIT_SHARE * counts["chunks"])
        inputs = models[name].metadata.get("inputs", ())
        varying = {each["name"]: each["datatype"] for each in inputs if -1 in each["shape"][1:]}
        if is_split and varying and counts["chunk_rows"] < _LOW_FILL * counts["chunk_room"]:
            fill = counts["chunk_rows"] / counts["chunk_room"]
            fillers = [f"{_key(each)} = {_filler(datatype)}" for each, datatype in varying.items()]
            yield warning(
                f"model {name!r} fills {fill:.0%} of its batches, because its rows differ in shape",
                f"if padding does not change its answers, as with an attention mask, set "
                f"pad = {{ {', '.join(fillers)} }} in [models.{_key(name)}]",
            )


def _key(name: str) -> str:
    """Returns a name as a TOML key."""
    return name if name.isascii() and name.replace("-", "_").isidentifier() else json.dumps(name)


def _filler(datatype: str) -> str:
    return '""' if datatype == "BYTES" else "0"
