"""Notifications that a job has ended. Each stays in the outbox until a worker delivers it or gives up."""

import math
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, field
from msgspec.json import decode

from tritonq.core.record import JobRecord
from tritonq.store.connection import Connection
from tritonq.store.scripts import Script

_CLAIM, _SETTLE = Script("system/outbox_claim"), Script("system/outbox_settle")
Channel = Literal["webhook", "on_done"]


class Notification(Struct):
    """One leased attempt. The `id` is the same in every attempt, and differs for each run of a job."""

    id: str
    token: str
    attempt: int = field(name="attempts")
    receiver: str
    """The same for all notifications that go to one server."""
    job: JobRecord
    """The record at the moment that the job ended."""


def claim(
    redis: Connection,
    kind: Channel,
    *,
    loop: str,
    token: str,
    lease: float,
    limit: int,
    receiver_limit: int,
    busy: Mapping[str, int],
) -> list[Notification]:
    """Leases up to `limit` notifications. A receiver gets `receiver_limit`, less its count in `busy`."""
    limits = {"limit": limit, "receiver_limit": receiver_limit, "busy": busy}
    texts = _CLAIM(redis, kind=kind, loop=loop, token=token, lease_ms=math.ceil(1000 * lease), **limits)
    return [decode(text, type=Notification) for text in texts]


def settle(
    redis: Connection, notification: Notification, error: str | None = None, retry_in: float | None = None
) -> None:
    """Marks a notification as delivered, or with an `error` as failed, or with `retry_in` as due again."""
    state = "pending" if retry_in is not None else "failed" if error else "delivered"
    delay_ms = math.ceil(1000 * (retry_in or 0))
    _SETTLE(redis, id=notification.id, token=notification.token, state=state, error=error, delay_ms=delay_ms)
