"""How Celery uses our Redis. These settings must agree with the messages that the Lua scripts write."""

from typing import Any
from urllib.parse import quote

from tritonq.core.redis_address import RedisAddress
from tritonq.store.connection import sentinel_options
from tritonq_workers.settings import WorkerSettings

DEFAULT_QUEUE = "default"
PRIORITY_STEPS = [0, 3, 6, 9]


def broker_settings(settings: WorkerSettings) -> dict[str, Any]:
    address = settings.redis
    options: dict[str, Any] = {
        "global_keyprefix": f"{settings.namespace}:celery:",
        "priority_steps": PRIORITY_STEPS,
        "sep": ":",
        # Our leases redeliver lost tasks. Celery's own redelivery would repeat a long task after an hour.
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
