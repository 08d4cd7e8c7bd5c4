"""Throughput and backlog, read from Redis."""

from __future__ import annotations

from dataclasses import dataclass

from tritonq._store.connection import Connection


@dataclass(frozen=True, kw_only=True)
class Stats:
    pass


def read_stats(redis: Connection) -> Stats:
    raise NotImplementedError
