"""The Inference tab's first page, and the metrics that it polls."""

from typing import Any

from tritonq.client.stats import UNKNOWN, stats_at, stats_json
from tritonq.store import metrics
from tritonq.store.connection import Connection
from tritonq_workers.monitoring.flower.page import Page

_HOUR_MS = 3_600_000


class OverviewPage(Page):
    def get(self) -> None:
        self.render("overview.html")


class OverviewMetrics(Page):
    """Answers with `Stats` and the charts' time slots from `since` on. The page keeps the earlier slots."""

    async def get(self) -> None:
        since = self.get_argument("since", 0, type=int)
        self.write(await self.call_store(_read, self.service.redis, since))

    def show_problem(self, problem: str) -> None:
        self.finish({"problem": problem})


def _read(redis: Connection, since: int) -> dict[str, Any]:
    snapshot = metrics.snapshot(redis)
    numbers = range(max(since, snapshot.slot - _HOUR_MS // snapshot.slot_ms), snapshot.slot + 1)
    used = [label for label, total in metrics.totals(redis, snapshot.models).items() if total]
    history = {
        label or UNKNOWN: {number: _charted(counters) for number, counters in slots.items()}
        for label, slots in metrics.slots(redis, used, numbers).items()
    }
    stats = stats_json(stats_at(redis, snapshot))
    return {"stats": stats, "now": snapshot.now, "slot_ms": snapshot.slot_ms, "history": history}


def _charted(counters: metrics.Counters) -> dict[str, int]:
    counts = {name: counters[name] for name in ("rows", "succeeded", "retries")}
    return counts | {"failed": counters["failed"] + counters["timed_out"]}
