"""The headers and certificates with which Triton is called."""

import logging
import ssl
import time
from pathlib import Path

from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.transport import Headers

_log = logging.getLogger(__name__)
_REREAD_SECONDS = 1.0


class Credentials:
    def __init__(self, settings: ModelSettings) -> None:
        self._fixed = {name.lower(): v.get_secret_value() for name, v in settings.triton_headers.items()}
        self._file, self._read_at, self._had_token = settings.triton_token_file, -_REREAD_SECONDS, False
        self._headers: Headers = tuple(self._fixed.items())

    def headers(self) -> Headers:
        """Includes the bearer token that the token file holds now, or else the last one that it held."""
        if self._file and time.monotonic() - self._read_at >= _REREAD_SECONDS:
            if token := read_token(self._file):
                self._headers = tuple((self._fixed | {"authorization": f"Bearer {token}"}).items())
            elif self._had_token:
                _log.warning("%s holds no token, so the last one stays in use", self._file)
            self._had_token, self._read_at = bool(token), time.monotonic()
        return self._headers


def read_token(file: Path) -> str | None:
    try:
        token = file.read_text("utf-8-sig").strip()
    except (OSError, UnicodeDecodeError):
        return None
    return token if token.isascii() and token.isprintable() else None


def tls_problem(settings: ModelSettings) -> str | None:
    """Returns what is wrong with the certificate files. gRPC's own error does not name the file."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if settings.triton_ca_file:
            context.load_verify_locations(settings.triton_ca_file)
    except OSError:
        return f"triton_ca_file ({settings.triton_ca_file}) holds no PEM certificate"
    try:
        if settings.triton_cert_file:
            context.load_cert_chain(settings.triton_cert_file, settings.triton_key_file, password="")
    except OSError:
        return "triton_cert_file and triton_key_file are not a PEM certificate and its unencrypted key"
    return None
