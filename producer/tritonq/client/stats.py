"""Throughput, backlog and waiting times. They are read from Redis, so they cover every worker."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from typing import Any

from tritonq.store import catalog, metrics
from tritonq.store.connection import Connection
from tritonq.store.metrics import Backlog, Counters, QueueSnapshot

UNKNOWN = "(unknown)"
"""Stands for every model name that no worker has seen in Triton, so that typos make no new series."""

_WINDOW_MS = 60_000
_REPLICA_SILENCE_MS = 20_000


@dataclass(frozen=True, kw_only=True)
class Counts:
    """Committed rows, jobs by their final state, retried chunks, and tasks that lost their worker."""

    rows: int
    rows_failed: int
    succeeded: int
    failed: int
    canceled: int
    timed_out: int
    retries: int
    rescues: int


@dataclass(frozen=True, kw_only=True)
class ModelStats:
    """Times are seconds. Rates, percentiles, `chunk_fill` and `recent` cover `Stats.window`."""

    queue: str
    rows_per_second: float
    jobs_per_second: float
    backlog_jobs: int
    backlog_rows: int
    oldest_wait: float
    detail: str | None
    wait_p50: float | None
    wait_p95: float | None
    run_p50: float | None
    run_p95: float | None
    chunk_fill: float | None
    recent: Counts
    total: Counts


@dataclass(frozen=True, kw_only=True)
class ReplicaStats:
    """A Triton server as a worker last saw it. `models` maps names to their ready versions."""

    up: bool
    problem: str | None
    models: dict[str, list[str]]


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The metrics of one namespace at the time `at`. `window` is how many seconds the rates cover."""

    at: datetime
    window: float
    workers: int
    models: dict[str, ModelStats]
    replicas: dict[str, ReplicaStats]


def read_stats(redis: Connection) -> Stats:
    return stats_at(redis, metrics.snapshot(redis))


def stats_at(redis: Connection, snapshot: QueueSnapshot) -> Stats:
    first = (snapshot.now - _WINDOW_MS) // snapshot.slot_ms
    window = (snapshot.now - first * snapshot.slot_ms) / 1000
    # The totals are read last, so that they are never less than the window's counts.
    slots = metrics.slots(redis, snapshot.models, range(first, snapshot.slot + 1))
    models = {}
    for label, total in metrics.totals(redis, snapshot.models).items():
        backlog = snapshot.models[label]
        if label or total or backlog.jobs:
            recent: Counters = sum(slots[label].values(), Counter())
            models[label or UNKNOWN] = _model_stats(snapshot.now, window, backlog, recent, total)
    return Stats(
        at=datetime.fromtimestamp(snapshot.now / 1000, UTC),
        window=window,
        workers=snapshot.workers,
        models=models,
        replicas=read_replicas(redis, snapshot.now),
    )


def read_replicas(redis: Connection, now: int) -> dict[str, ReplicaStats]:
    """Only workers look at Triton, so with none up nothing is known of it."""
    return {
        address: ReplicaStats(up=seen.up, problem=seen.problem, models=seen.models)
        for address, seen in catalog.replicas(redis).items()
        if now - seen.seen_at < _REPLICA_SILENCE_MS
    }


def stats_json(stats: Stats) -> dict[str, Any]:
    """Returns the JSON form that the CLI and Flower share."""
    return asdict(stats) | {"at": stats.at.isoformat(timespec="milliseconds")}


def percentile(histogram: Mapping[int, int], share: float) -> float | None:
    """Estimates a percentile, assuming that the durations in a bucket are evenly spread."""
    rank = share * sum(histogram.values())
    for bucket, count in histogram.items():
        if rank <= count:
            bottom = metrics.bucket_top(bucket - 1) if bucket else 0
            return bottom + (metrics.bucket_top(bucket) - bottom) * rank / count
        rank -= count
    return None


def _model_stats(now: int, window: float, backlog: Backlog, recent: Counters, total: Counters) -> ModelStats:
    waits, runs = metrics.histogram(recent, "wait"), metrics.histogram(recent, "run")
    return ModelStats(
        queue=backlog.queue,
        rows_per_second=recent["rows"] / window,
        jobs_per_second=recent["succeeded"] / window,
        backlog_jobs=backlog.jobs,
        backlog_rows=backlog.rows,
        oldest_wait=(now - backlog.waiting_since) / 1000,
        detail=backlog.reason,
        wait_p50=percentile(waits, 0.5),
        wait_p95=percentile(waits, 0.95),
        run_p50=percentile(runs, 0.5),
        run_p95=percentile(runs, 0.95),
        chunk_fill=recent["chunk_rows"] / recent["chunk_room"] if recent["chunk_room"] else None,
        recent=_counts(recent),
        total=_counts(total),
    )


def _counts(counters: Counters) -> Counts:
    return Counts(**{field.name: counters[field.name] for field in fields(Counts)})
