"""Tells others that a job has ended: by webhook, and by a task of their own Celery app."""

from __future__ import annotations

from tritonq._settings import Settings
from tritonq._store.connection import Connection
from tritonq_workers._loop import Loop
from tritonq_workers._notices.callback import Callbacks
from tritonq_workers._notices.courier import Courier
from tritonq_workers._notices.settings import OnDoneSettings, WebhookSettings
from tritonq_workers._notices.webhook import Webhooks


def delivery_loops(settings: Settings, redis: Connection) -> list[Loop]:
    """The loops, not yet started. Raises `InvalidSettings` for a fault in `[webhooks]` or `[on_done]`."""
    webhooks, on_done = WebhookSettings.load(), OnDoneSettings.load()
    return [
        Courier(redis, "webhook", Webhooks(webhooks).send, webhooks, grace=settings.lease_seconds),
        Courier(redis, "on_done", Callbacks(on_done).send, on_done, grace=settings.lease_seconds),
    ]
