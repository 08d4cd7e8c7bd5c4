"""Reads the figures that the scripts keep (`lua/lib/3_figures.lua`).

They go by label: a model's name if it is in the catalogue, and the empty one for all other names.
"""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from tritonq.store.connection import Connection
from tritonq.store.scripts import Script

_FIGURES = Script("figures")
_PARKED_CLASSES = ("alone", "small", "bulk")
Counters = Counter[str]


@dataclass(frozen=True, kw_only=True)
class Backlog:
    queue: str
    jobs: int
    rows: int
    waiting_since: int
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class QueueSnapshot:
    """How things stand at `now`. Times are milliseconds on Redis's clock."""

    now: int
    slot_ms: int
    models: dict[str, Backlog]
    workers: int
    consumers: dict[str, int]
    used: int | None = None
    ceiling: float | None = None

    @property
    def slot(self) -> int:
        """The number of the time slot that is being filled."""
        return self.now // self.slot_ms


def snapshot(redis: Connection) -> QueueSnapshot:
    fields = json.loads(_FIGURES(redis))
    models = {label: Backlog(**each) for label, each in sorted(fields.pop("models").items())}
    return QueueSnapshot(models=models, **fields)


def totals(redis: Connection, labels: Iterable[str]) -> dict[str, Counters]:
    keys = {label: redis.key("totals", label) for label in labels}
    return dict(zip(keys, _tallies(redis, keys.values()), strict=True))


def slots(redis: Connection, labels: Collection[str], numbers: range) -> dict[str, dict[int, Counters]]:
    """Each label's time slots by number, without the empty ones."""
    wanted = list(itertools.product(labels, numbers))
    tallies = _tallies(redis, (redis.key("window", f"{number}:{label}") for label, number in wanted))
    found: dict[str, dict[int, Counters]] = {label: {} for label in labels}
    for (label, number), tally in zip(wanted, tallies, strict=True):
        if tally:
            found[label][number] = tally
    return found


def parked(redis: Connection, model: str) -> int:
    """How many of a model's tasks wait for a permit, outside Celery's lists."""
    return sum(
        redis.pipeline([("ZCARD", redis.key("parked", f"{each}:{model}")) for each in _PARKED_CLASSES])
    )


def histogram(tally: Counters, name: str) -> dict[int, int]:
    """How many durations fell into each bucket, in ascending order."""
    start = f"{name}:"
    buckets = [(int(field.removeprefix(start)), n) for field, n in tally.items() if field.startswith(start)]
    return dict(sorted(buckets))


def bucket_top(bucket: int) -> float:
    """The longest duration that a bucket holds, in seconds."""
    return float(2 ** (bucket / 2) / 1000)


def _tallies(redis: Connection, keys: Iterable[str]) -> list[Counters]:
    commands = [("HGETALL", key) for key in keys]
    return [_tally(flat) for flat in redis.pipeline(commands)] if commands else []


def _tally(flat: Sequence[bytes]) -> Counters:
    return Counter({field.decode(): int(count) for field, count in zip(flat[::2], flat[1::2], strict=True)})
