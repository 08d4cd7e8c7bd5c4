"""Finding, checking and probing local TCP ports."""

import secrets
import socket

LOOPBACK = "127.0.0.1"

# These are below the kernel's range for outgoing connections, which could take a stopped server's port.
_PORTS = range(15000, 32000)
_given: set[int] = set()


def free_port() -> int:
    while True:
        port = secrets.choice(_PORTS)
        if port not in _given and why_taken(LOOPBACK, port) is None:
            _given.add(port)
            return port


def why_taken(host: str, port: int) -> str | None:
    """Returns why a server cannot listen there, or None if it can."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            return error.strerror or str(error)
    return None


def accepts(host: str, port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((host, port)) == 0
