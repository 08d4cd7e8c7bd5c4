"""The outbox: notices that a job has ended, which stay until a worker has delivered them or given up."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tritonq.store.connection import Connection
from tritonq.store.jobs import Snapshot
from tritonq.store.scripts import Script

_CLAIM, _SETTLE = Script("notice_claim"), Script("notice_settle")
Kind = Literal["webhook", "on_done"]


@dataclass(frozen=True)
class Notification:
    """One leased attempt. The `id` is the same in every attempt, and differs for each run of a job."""

    id: str
    token: str
    attempt: int
    receiver: str
    """Equal for notices that go to the same server."""
    job: Snapshot
    """The job as it ended."""


def claim(
    redis: Connection,
    kind: Kind,
    *,
    courier: str,
    token: str,
    lease: float,
    room: int,
    share: int,
    busy: Mapping[str, int],
) -> list[Notification]:
    """Up to `room` notices, and for one receiver up to `share` less the number in `busy`."""
    now, *texts = _CLAIM(
        redis, kind=kind, courier=courier, token=token, lease_ms=_ms(lease), room=room, share=share, busy=busy
    )
    return [
        Notification(each["id"], token, each["attempts"], each["receiver"], Snapshot(each["job"], now, None))
        for each in map(json.loads, texts)
    ]


def settle(
    redis: Connection, notice: Notification, error: str | None = None, retry_in: float | None = None
) -> None:
    """With no error the notice is delivered. With one it has failed, unless it has a `retry_in`."""
    if retry_in is None:
        _SETTLE(
            redis, id=notice.id, token=notice.token, state="failed" if error else "delivered", error=error
        )
    else:
        _SETTLE(redis, id=notice.id, token=notice.token, state="pending", error=error, delay_ms=_ms(retry_in))


def _ms(seconds: float) -> int:
    return math.ceil(1000 * seconds)
