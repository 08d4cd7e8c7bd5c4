"""Where Redis is: one server, a Unix socket, or a primary that Sentinels name."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

_FORMS = (
    "write it as redis://[user:password@]host:port/db, rediss://..., unix:///path or "
    "redis+sentinel://host:port,host:port/service, and percent-encode a password's special characters"
)
_TLS_FILES = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile"}
_TLS_OPTIONS = _TLS_FILES | {"ssl_cert_reqs", "ssl_check_hostname"}
_SENTINEL_LOGIN = {"sentinel_username", "sentinel_password"}


class _Mistake(ValueError):
    """Its message quotes nothing of the URL."""


@dataclass(frozen=True)
class RedisAddress:
    """A parsed `redis_url`. Its `str` and `repr` hold no secret."""

    hosts: tuple[tuple[str, int], ...] = ()
    socket: str | None = None
    service: str | None = None
    db: int = 0
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tls: dict[str, Any] | None = None
    sentinel_login: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, url: str) -> RedisAddress:
        try:
            return cls._parse(url)
        except _Mistake:
            raise
        except ValueError:
            # The parser's own message may quote a piece of the password.
            raise ValueError(_FORMS) from None

    @classmethod
    def _parse(cls, url: str) -> RedisAddress:
        scheme, _, rest = url.partition("://")
        parts = urlsplit(f"//{rest}")
        query = dict(parse_qsl(parts.query, strict_parsing=bool(parts.query)))
        # A raw slash in a password would put its rest in the path, which errors show.
        if parts.fragment or "@" in parts.path or set(query) - _TLS_OPTIONS - _SENTINEL_LOGIN - {"db"}:
            raise ValueError
        if _TLS_OPTIONS & set(query) and not scheme.startswith("rediss"):
            raise _Mistake("it has ssl_* options and would connect without TLS: begin it with rediss://")
        login: dict[str, Any] = {
            "username": unquote(parts.username) if parts.username else None,
            "password": unquote(parts.password) if parts.password else None,
        }
        if scheme == "unix" and parts.path and not parts.hostname:
            return cls(socket=unquote(parts.path), db=_database(query.get("db", "0")), **login)
        if scheme not in ("redis", "rediss", "redis+sentinel", "rediss+sentinel"):
            raise ValueError

        path = [unquote(step) for step in parts.path.split("/") if step]
        service = path.pop(0) if scheme.endswith("sentinel") and path else None
        hosts = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
        if len(path) > 1 or (service is None and (len(hosts) > 1 or scheme.endswith("sentinel"))):
            raise ValueError
        return cls(
            hosts=tuple((h.hostname or "127.0.0.1", h.port or (26379 if service else 6379)) for h in hosts),
            service=service,
            db=_database(path[0] if path else query.get("db", "0")),
            tls=_tls_options(query) if scheme.startswith("rediss") else None,
            sentinel_login={k.removeprefix("sentinel_"): query[k] for k in _SENTINEL_LOGIN & set(query)},
            **login,
        )

    def __str__(self) -> str:
        place = self.socket or ",".join(f"{host}:{port}" for host, port in self.hosts)
        return f"{self.service!r} behind the Sentinels {place}" if self.service else place


def _database(number: str) -> int:
    if not number.isdecimal():
        raise ValueError
    return int(number)


def _tls_options(query: dict[str, str]) -> dict[str, Any]:
    for name in sorted(_TLS_FILES & set(query)):
        if not Path(query[name]).is_file():
            raise _Mistake(f"its {name} names no file")
    if query.get("ssl_cert_reqs", "none") not in ("none", "optional", "required"):
        raise _Mistake("its ssl_cert_reqs must be required, optional or none")
    options: dict[str, Any] = {"ssl_cert_reqs": "required"} | {k: query[k] for k in _TLS_OPTIONS & set(query)}
    checked = query.get("ssl_check_hostname", "true").lower() not in ("0", "false", "no")
    return options | {"ssl_check_hostname": checked and options["ssl_cert_reqs"] != "none"}
