"""The connection to Redis: a bounded pool, retries through outages, and errors in our own terms."""

import logging
import queue
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError

from tritonq.core.backoff import backoff
from tritonq.core.errors import QueueFull, StoreUnavailable
from tritonq.core.per_process import PerProcess
from tritonq.core.redis_address import RedisAddress
from tritonq.core.settings import ClientSettings
from tritonq.store.exchange import Command, exchange, fetch_large

_log = logging.getLogger("tritonq")
_POOL_SIZE = 16
_SOCKET_TIMEOUT = 5.0
_FIRST_CONTACT_PATIENCE = 1.0
_PRIMARY_RECHECK = 0.5
_OLDEST_REDIS = 7
_ACL_REPLIES = ("ACL failure", "The user executing the script")
_TRANSIENT_REPLIES = ("BUSY ", "MASTERDOWN", "NOREPLICAS", "MISCONF", "READONLY", "UNBLOCKED")
_Talk = Callable[[Any, Sequence[Command]], list[Any]]


class Outage(StoreUnavailable):
    """Redis cannot be reached for now, as opposed to refusing a command."""


class _Pool:
    """The idle connections, and the places that bound their number. A caller holds a place to use one."""

    def __init__(self) -> None:
        self.idle: list[Any] = []
        self.places: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(_POOL_SIZE):
            self.places.put(None)

    def take_idle(self) -> Any:
        """Returns the connection that was used last, or None."""
        try:
            return self.idle.pop()
        except IndexError:
            return None


class Connection:
    """Runs commands that are safe to run twice, and tries them again for `redis_patience` seconds."""

    def __init__(self, settings: ClientSettings) -> None:
        self.prefix = f"{settings.namespace}:"
        self.address = settings.redis
        self._patience = settings.redis_patience
        self._pool = PerProcess(_Pool)
        self._sentinel = PerProcess(lambda: _sentinel(self.address))
        self._primary: tuple[str, int] | None = None
        self._ask_sentinels_at = 0.0
        self.ever_reached = False

    def key(self, kind: str, name: str | None = None) -> str:
        return self.prefix + kind if name is None else f"{self.prefix}{kind}:{name}"

    def keys(self, kinds: Sequence[str], names: Iterable[str]) -> list[str]:
        """Returns, for each name in turn, its key of each kind."""
        starts = [self.key(kind, "") for kind in kinds]
        return [start + name for name in names for start in starts]

    def execute(self, *command: str | bytes | int, patience: float | None = None) -> Any:
        return self.pipeline([command], patience=patience)[0]

    def fetch_large(self, *command: str | bytes | int, patience: float | None = None) -> Any:
        """Runs a command that only reads strings, which may be large."""
        return self._retried(fetch_large, [command], patience)[0]

    def pipeline(self, commands: Sequence[Command], *, patience: float | None = None) -> list[Any]:
        """Sends commands on one connection, and returns their replies. `patience` overrides the setting."""
        return self._retried(exchange, commands, patience)

    def _retried(self, talk: _Talk, commands: Sequence[Command], patience: float | None) -> list[Any]:
        if patience is None:
            # A server that never answered is more likely a typo than an outage.
            patience = self._patience if self.ever_reached else min(self._patience, _FIRST_CONTACT_PATIENCE)
        give_up_at, failures = time.monotonic() + patience, 0
        while True:
            try:
                return self._send(talk, commands)
            except exceptions.RedisError as error:
                if not _is_transient(error) or (failures and time.monotonic() >= give_up_at):
                    raise self._translate(error) from None
            time.sleep(backoff(failures, 0.02, 0.25) if failures else 0)  # A stale connection needs no wait.
            failures += 1

    def info(self) -> dict[str, str]:
        return _fields(self.execute("INFO"))

    def now_ms(self, patience: float | None = None) -> int:
        seconds, microseconds = map(int, self.execute("TIME", patience=patience))
        return 1000 * seconds + microseconds // 1000

    def check_rights(self) -> None:
        """Raises unless this user may do what a submit does: run a script, write our keys, and publish."""
        sha = self.execute("SCRIPT", "LOAD", "redis.call('DEL', ARGV[1]) redis.call('PUBLISH', ARGV[2], '')")
        self.execute("EVALSHA", sha, 0, self.key("doctor"), self.key("events"))

    def check_writable(self) -> None:
        """Raises unless Redis takes a write. A read would succeed on a replica, or with a full disk."""
        self.execute("DEL", self.key("doctor"))

    def open(self) -> Any:
        """Returns a new connection that is not part of the pool."""
        address = self.address
        options: dict[str, Any] = {
            "db": address.db,
            "username": address.username,
            "password": address.password,
            "protocol": 2,
            "socket_timeout": _SOCKET_TIMEOUT,
            "socket_read_size": 1 << 18,
            "retry": Retry(NoBackoff(), 0),
        }
        if address.socket:
            link = redis.UnixDomainSocketConnection(address.socket, **options)  # type: ignore[abstract, no-untyped-call]
            link.socket_timeout = _SOCKET_TIMEOUT  # The constructor of redis-py 5.0 drops it.
            return link
        host, port = self.primary()
        kind = redis.SSLConnection if address.tls else redis.Connection
        return kind(host=host, port=port, socket_connect_timeout=2, **options, **address.tls or {})

    def primary(self) -> tuple[str, int]:
        """Returns where Redis is now. It keeps asking, as a failover can leave the old one writable."""
        if self.address.service is None:
            return self.address.hosts[0]
        if self._primary is None or time.monotonic() > self._ask_sentinels_at:
            asked_at = time.monotonic()
            self._ask_sentinels_at = asked_at + _PRIMARY_RECHECK
            try:
                self._primary = self._sentinel.get().discover_master(self.address.service)
            except exceptions.ConnectionError:
                if self._primary is None:
                    raise
                # Sentinels that time out must not hold up the work of a primary that answers.
                self._ask_sentinels_at += 5 * (time.monotonic() - asked_at)
        return self._primary

    def moved(self, link: Any) -> bool:
        return self.address.service is not None and (link.host, link.port) != self.primary()

    def close(self) -> None:
        pool = self._pool.take()
        while pool and (link := pool.take_idle()):
            link.disconnect()

    def _send(self, talk: _Talk, commands: Sequence[Command]) -> list[Any]:
        pool, link = self._pool.get(), None
        place: list[None] = []
        try:
            # A signal handler may raise after any call. This one takes a place and notes it in a single step.
            place.extend(map(queue.SimpleQueue.get, (pool.places,)))
            link = pool.take_idle()
            if link is not None and self.moved(link):
                link.disconnect()
                link = None
            link = link or self.open()
            if not self.ever_reached:
                self._inspect(link)
            replies = talk(link, commands)
        except BaseException:
            # Replies may still be on their way, and the next caller must not read them as its own.
            if link is not None:
                link.disconnect()
            raise
        else:
            pool.idle.append(link)
            return replies
        finally:
            if place:
                pool.places.put(None)

    def _inspect(self, link: Any) -> None:
        try:
            info = _fields(exchange(link, [("INFO",)])[0])
        except exceptions.NoPermissionError:
            info = {}
        check_version(info, self.address)
        if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
            _log.warning(
                "Redis at %s evicts keys when it is full (maxmemory-policy %s), which loses jobs and "
                "results: set maxmemory-policy noeviction",
                self.address,
                policy,
            )
        self.ever_reached = True

    def _translate(self, error: exceptions.RedisError) -> Exception:
        if isinstance(error, exceptions.OutOfMemoryError) or "because of: OOM" in str(error):
            return QueueFull("Redis is out of memory: try again later, or raise its maxmemory", retry_after=5)
        if isinstance(error, exceptions.AuthenticationError):
            problem = "refused the login: check the user name and password in TRITONQ_REDIS_URL"
        elif isinstance(error, exceptions.NoPermissionError) or str(error).startswith(_ACL_REPLIES):
            problem = f"refused a command ({error}): give the user the rights that docs/redis.md lists"
        elif isinstance(error, MasterNotFoundError):
            problem = (
                "has no primary that a Sentinel names: start the Sentinels, or correct their addresses, "
                "the service's name and sentinel_password in TRITONQ_REDIS_URL"
            )
        elif isinstance(error, exceptions.ReadOnlyError):
            problem = "is a read-only replica: point TRITONQ_REDIS_URL at the primary or its Sentinels"
        elif _is_transient(error):
            problem = f"cannot be reached ({error}): start it (`tritonq up`), or correct TRITONQ_REDIS_URL"
        elif isinstance(error, exceptions.NoScriptError) or "user_script:" in str(error):
            return error  # `Script` deals with these.
        else:
            problem = f"answered with an error: {error}"
        return (Outage if _is_transient(error) else StoreUnavailable)(f"Redis at {self.address} {problem}")


def check_version(info: dict[str, str], address: RedisAddress) -> None:
    version = info.get("redis_version")
    if version and int(version.split(".")[0]) < _OLDEST_REDIS:
        raise StoreUnavailable(f"Redis at {address} is version {version}: use Redis 7 or Valkey")


def _fields(info: bytes) -> dict[str, str]:
    return dict(line.split(":", 1) for line in info.decode(errors="replace").splitlines() if ":" in line)


def _is_transient(error: exceptions.RedisError) -> bool:
    if isinstance(error, exceptions.AuthenticationError):
        return False
    transient = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError)
    return isinstance(error, (*transient, exceptions.MasterDownError)) or str(error).startswith(
        _TRANSIENT_REPLIES
    )


def sentinel_options(address: RedisAddress) -> dict[str, Any]:
    """Returns the options for connecting to the Sentinels themselves."""
    tls = {"ssl": True, **address.tls} if address.tls else {}
    # Left alone, redis-py would try a dead Sentinel again and again before it asks the next.
    quick = {"socket_timeout": 1, "socket_connect_timeout": 1, "retry": Retry(NoBackoff(), 0)}
    return quick | address.sentinel_login | tls


def _sentinel(address: RedisAddress) -> Any:
    return redis.Sentinel(address.hosts, sentinel_kwargs=sentinel_options(address))
