"""The Inference tab's first page, and the figures that it polls."""

from __future__ import annotations

from typing import Any

from tornado import web

from tritonq.client.stats import UNKNOWN, stats_at, stats_json
from tritonq.store import metrics
from tritonq.store.connection import Connection
from tritonq_workers.monitoring.flower.page import Page

_HOUR_MS = 3_600_000


class OverviewPage(Page):
    def get(self) -> None:
        self.render("overview.html")


class Figures(Page):
    """`Stats`, and the charts' time slots from number `since` on: the page remembers the earlier ones."""

    async def get(self) -> None:
        since = self.get_argument("since", 0, type=int)
        self.write(await self.ask(_read, self.core.redis, since))

    def explain(self, problem: str) -> None:
        self.finish({"problem": problem})


class Asset(web.StaticFileHandler):
    def set_extra_headers(self, path: str) -> None:
        self.set_header("Cache-Control", "no-cache")  # So that no old script outlives an upgrade.


def _read(redis: Connection, since: int) -> dict[str, Any]:
    standing = metrics.snapshot(redis)
    numbers = range(max(since, standing.slot - _HOUR_MS // standing.slot_ms), standing.slot + 1)
    used = [label for label, total in metrics.totals(redis, standing.models).items() if total]
    history = {
        label or UNKNOWN: {number: _charted(tally) for number, tally in slots.items()}
        for label, slots in metrics.slots(redis, used, numbers).items()
    }
    stats = stats_json(stats_at(redis, standing))
    return {"stats": stats, "now": standing.now, "slot_ms": standing.slot_ms, "history": history}


def _charted(tally: metrics.Counters) -> dict[str, int]:
    counts = {name: tally[name] for name in ("rows", "succeeded", "retries")}
    return counts | {"failed": tally["failed"] + tally["timed_out"]}
