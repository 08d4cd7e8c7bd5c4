"""Reads one entry of `triton_url`: `host:port` for gRPC, or an `http://` or `https://` URL."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}
_FORMS = "write each address as host:port for gRPC, or as http[s]://host[:port][/prefix] for HTTP"


class TritonUrl(NamedTuple):
    scheme: str
    """Empty for gRPC."""
    host: str
    """An IPv6 address has no brackets here."""
    port: int
    prefix: str = ""
    """The path that comes before `/v2`."""

    @classmethod
    def parse(cls, url: str) -> "TritonUrl":
        """Raises a `ValueError` that quotes nothing of the URL, which may hold a password by mistake."""
        if "://" not in url:
            host, _, port = url.rpartition(":")
            if not host or "/" in host or "@" in host or not port.isdecimal() or not 0 < int(port) < 65536:
                raise ValueError(_FORMS)
            return cls("", host.strip("[]"), int(port))
        if re.search("[@?#]", url):
            raise ValueError("a URL takes no login, query or fragment: put secrets in triton_headers")
        if not re.fullmatch("[!-~]+", url):
            raise ValueError("keep a URL to ASCII with no spaces: percent-encode its path")
        try:
            parts = urlsplit(url)
            number = _DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
        except (KeyError, ValueError):
            raise ValueError(_FORMS) from None
        if not (parts.scheme in _DEFAULT_PORTS and parts.hostname and number):
            raise ValueError(_FORMS)
        return cls(parts.scheme, parts.hostname, number, parts.path.rstrip("/"))

    @property
    def is_http(self) -> bool:
        return bool(self.scheme)

    @property
    def is_loopback(self) -> bool:
        return self.host.startswith("127.") or self.host in ("localhost", "::1")

    @property
    def authority(self) -> str:
        """The host and the port. A scheme's default port is left out, as an ingress expects in `Host`."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _DEFAULT_PORTS.get(self.scheme) else f"{host}:{self.port}"

    def replica_address(self, ip: str) -> str:
        """Returns the name under which the server at one of the host's addresses is shown and stored.

        One ingress can lead to many Tritons, so the name of an HTTP replica keeps the host and the path.
        """
        if not self.is_http:
            return self._replace(host=ip).authority
        return str(self) if ip == self.host else f"{self}#{ip}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.prefix}" if self.is_http else self.authority
