"""Shows Redis that a worker process is alive, so that its tasks are rescued soon after it is killed."""

import logging
import secrets
import time
from typing import Any

from redis.exceptions import NoPermissionError, RedisError

from tritonq.store.connection import Connection

_log = logging.getLogger("tritonq")
_PING_SECONDS = 5.0
_REFUSED_SECONDS = 600.0


class Lifeline:
    """A subscription to a channel of the process's own. The kernel closes it when the process dies."""

    def __init__(self, redis: Connection) -> None:
        self._redis, self._name = redis, secrets.token_hex(6)
        self._link: Any = None
        self._ping_at = self._subscribe_at = 0.0

    @property
    def name(self) -> str | None:
        """The name for new leases, or None while there is no subscription to go by."""
        return None if self._link is None else self._name

    def keep(self) -> None:
        """Subscribes if need be, and checks the subscription. One thread calls this regularly."""
        link = self._link
        try:
            if link is not None and not self._redis.moved(link):
                self._check(link)
                return
        except (RedisError, OSError):
            pass
        self._link = None
        if link is not None:
            link.disconnect()
        if time.monotonic() >= self._subscribe_at:
            self._link = self._subscribe()

    def _check(self, link: Any) -> None:
        if time.monotonic() >= self._ping_at:
            self._ping_at = time.monotonic() + _PING_SECONDS
            link.send_command("PING")
            link.read_response()
        while link.can_read(0):  # The sweeper's probes.
            link.read_response()

    def _subscribe(self) -> Any:
        link = None
        try:
            link = self._redis.open()
            link.send_command("SUBSCRIBE", self._redis.key("alive", self._name))
            link.read_response()
        except (RedisError, OSError) as error:
            if isinstance(error, NoPermissionError):
                self._subscribe_at = time.monotonic() + _REFUSED_SECONDS
                _log.warning("if this worker is killed, its tasks will wait for lease_seconds: %s", error)
            if link is not None:
                link.disconnect()
            return None
        return link
