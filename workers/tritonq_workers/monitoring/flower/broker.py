"""The Broker tab.

Flower's own knows only the queues of the workers that were up when it started, and reaches Redis by rules
of its own, which leave out a second Sentinel and a socket's database. Nor does it know of parked tasks.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from tritonq.store import metrics
from tritonq.store.connection import Connection
from tritonq_workers.celery_app.broker import PRIORITY_STEPS
from tritonq_workers.monitoring.flower.page import Page


class BrokerPage(Page):
    async def get(self) -> None:
        redis = self.core.redis
        self.render("broker.html", address=str(redis.address), queues=await self.ask(_queues, redis))


def _queues(redis: Connection) -> dict[str, Counter[str]]:
    standing = metrics.snapshot(redis)
    queues: dict[str, Counter[str]] = defaultdict(Counter)
    for queue, workers in standing.consumers.items():
        queues[queue]["workers"] = workers
    for label, backlog in standing.models.items():
        queues[backlog.queue].update(
            jobs=backlog.jobs, rows=backlog.rows, parked=metrics.parked(redis, label)
        )
    for queue, counts in queues.items():
        lists = [f"{queue}:{priority}" if priority else queue for priority in PRIORITY_STEPS]
        counts["messages"] = sum(redis.pipeline([("LLEN", redis.key("celery", each)) for each in lists]))
    return dict(sorted(queues.items()))
