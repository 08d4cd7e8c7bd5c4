"""Celery's settings for our Redis. They must agree with the messages that `lib/5_messages.lua` writes."""

from __future__ import annotations

from typing import Any
from urllib.parse import quote

from tritonq._settings import Settings
from tritonq._store.address import RedisAddress
from tritonq._store.connection import sentinel_options

DEFAULT_QUEUE = "default"
PRIORITY_STEPS = [0, 3, 6, 9]


def broker_settings(settings: Settings) -> dict[str, Any]:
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
    }


def _url(address: RedisAddress) -> str:
    user, password = (quote(part or "", safe="") for part in (address.username, address.password))
    login = f"{user}:{password}@" if user or password else ""
    if address.socket:
        return f"redis+socket://{login}{quote(address.socket)}?virtual_host={address.db}"
    scheme = "sentinel" if address.service else "redis"
    hosts = [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in address.hosts]
    return ";".join(f"{scheme}://{login}{host}/{address.db}" for host in hosts)
