"""Tells others that a job has ended: by webhook, and by a task of their own Celery app."""

from __future__ import annotations

from tritonq.store.connection import Connection
from tritonq_workers.background.loop import Loop
from tritonq_workers.notifications.callback import Callbacks
from tritonq_workers.notifications.delivery import DeliveryLoop
from tritonq_workers.notifications.settings import OnDoneSettings, WebhookSettings
from tritonq_workers.notifications.webhook import Webhooks
from tritonq_workers.settings import WorkerSettings


def delivery_loops(settings: WorkerSettings, redis: Connection) -> list[Loop]:
    """The loops, not yet started. Raises `InvalidSettings` for a fault in `[webhooks]` or `[on_done]`."""
    webhooks, on_done = WebhookSettings.load(), OnDoneSettings.load()
    return [
        DeliveryLoop(redis, "webhook", Webhooks(webhooks).send, webhooks, grace=settings.lease_seconds),
        DeliveryLoop(redis, "on_done", Callbacks(on_done).send, on_done, grace=settings.lease_seconds),
    ]
