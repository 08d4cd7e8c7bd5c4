"""Our replacement for Flower's Broker tab.

Flower's tab shows no parked tasks, and only the queues of the workers that were up when it started. Its
Redis client also ignores every Sentinel but the first, and the database of a Unix socket URL.
"""

from collections import Counter, defaultdict

from tritonq.store import metrics
from tritonq.store.connection import Connection
from tritonq_workers.monitoring.flower.page import Page


class BrokerPage(Page):
    async def get(self) -> None:
        redis = self.service.redis
        self.render("broker.html", address=str(redis.address), queues=await self.call_store(_queues, redis))


def _queues(redis: Connection) -> dict[str, Counter[str]]:
    snapshot = metrics.snapshot(redis)
    queues: dict[str, Counter[str]] = defaultdict(Counter)
    for queue, workers in snapshot.consumers.items():
        queues[queue]["workers"] = workers
    for label, backlog in snapshot.models.items():
        parked = metrics.parked(redis, label)
        queues[backlog.queue].update(jobs=backlog.jobs, rows=backlog.rows, parked=parked)
    for queue, messages in metrics.queued_messages(redis).items():
        queues[queue]["messages"] = messages
    return dict(sorted(queues.items()))
