"""How Celery uses our Redis. Its settings must agree with the messages that `lib/06_messages.lua` writes."""

from __future__ import annotations

import logging
from typing import Any
from urllib.parse import quote

from celery.worker.consumer import Consumer
from celery.worker.state import maybe_shutdown
from redis import exceptions

from tritonq.core.redis_address import RedisAddress
from tritonq.store.connection import sentinel_options
from tritonq_workers.settings import WorkerSettings

DEFAULT_QUEUE = "default"
PRIORITY_STEPS = [0, 3, 6, 9]

_log = logging.getLogger(__name__)
_LOOK_SECONDS = 1.0
_EVENTS_SECONDS = 0.2


class PromptConsumer(Consumer):  # type: ignore[misc]
    """Goes back to work within a second of Redis's return, wherever it returns."""

    def ensure_connected(self, conn: Any) -> Any:
        """Celery's own pause between tries grows to 30 seconds."""
        reported: set[type] = set()

        def report(error: Exception, _: float) -> None:
            if type(error) not in reported:
                reported.add(type(error))
                _log.warning("waiting for Redis at %s: %s", self.app.settings.redis, error)

        pauses = {"interval_start": 0.25, "interval_step": 0.25, "interval_max": _LOOK_SECONDS}
        return super().ensure_connected(conn.ensure_connection(report, callback=maybe_shutdown, **pauses))

    def on_connection_error_after_connected(self, exc: Exception) -> None:
        """Celery's own line gives only the error's class."""
        _log.warning("lost Redis at %s: %s", self.app.settings.redis, exc)
        super().on_connection_error_after_connected(exc)

    def register_with_event_loop(self, hub: Any) -> None:
        super().register_with_event_loop(hub)
        hub.call_repeatedly(_EVENTS_SECONDS, self._flush_events)
        if self.app.settings.redis.service:
            hub.call_repeatedly(_LOOK_SECONDS, self._follow_primary, self.app.redis.primary())

    def on_send_event_buffered(self) -> None:
        """Events leave in batches, on a timer. One by one, they cost as much as a small task itself."""

    def _follow_primary(self, connected_to: tuple[str, int]) -> None:
        """Celery would go on waiting for messages at the old primary, which sends no word of a failover."""
        if self.app.redis.primary() != connected_to:
            raise exceptions.ConnectionError("the Sentinels name a new primary")


def broker_settings(settings: WorkerSettings) -> dict[str, Any]:
    address = settings.redis
    options: dict[str, Any] = {
        "global_keyprefix": f"{settings.namespace}:celery:",
        "priority_steps": PRIORITY_STEPS,
        "sep": ":",
        # Leases are the only redelivery. Celery's own would run a long task twice, an hour late.
        "ack_emulation": False,
        "socket_timeout": 5,
        "socket_connect_timeout": 2,
        "health_check_interval": 5,
    }
    if address.service:
        options |= {"master_name": address.service, "sentinel_kwargs": sentinel_options(address)}
    return {
        "broker_url": _url(address),
        "broker_use_ssl": address.tls or False,
        "broker_transport_options": options,
        "broker_connection_retry_on_startup": True,
        "broker_connection_max_retries": None,
        "broker_channel_error_retry": True,
        "worker_consumer": f"{__name__}:PromptConsumer",
    }


def _url(address: RedisAddress) -> str:
    user, password = (quote(part or "", safe="") for part in (address.username, address.password))
    login = f"{user}:{password}@" if user or password else ""
    if address.socket:
        return f"redis+socket://{login}{quote(address.socket)}?virtual_host={address.db}"
    scheme = "sentinel" if address.service else "redis"
    hosts = [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in address.hosts]
    return ";".join(f"{scheme}://{login}{host}/{address.db}" for host in hosts)
