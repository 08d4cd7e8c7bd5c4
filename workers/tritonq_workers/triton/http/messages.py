"""HTTP requests and responses, apart from the library that carries them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from tritonq_workers.triton.failures import TritonError, classify
from tritonq_workers.triton.transport import Headers

# Triton does not decode a path, and a proxy may resolve dots and escaped slashes in one.
_PLAIN_NAME = re.compile(r"[\w.~!$&'()*+,=:@-]+", re.ASCII)
_NO_MODELS = (".", "..", "stats")


class Request(NamedTuple):
    method: str
    path: str
    """Without the URL's prefix."""
    body: bytes | None = None
    headers: Headers = ()


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes
    request_line: str
    """The method and the whole path that it answers."""
    secrets: tuple[str, ...]
    """What the request's headers held, which an error page may repeat."""


def model_path(model: str, version: str = "", *, under: str = "/v2/models") -> str:
    """Returns a model's path. Raises `TritonError` for a name that cannot stand in one."""
    if model in _NO_MODELS or not _PLAIN_NAME.fullmatch(model):
        message = f"no HTTP request can name a model {model!r}: rename it, or reach Triton over gRPC"
        raise TritonError(classify("NOT_FOUND", message))
    return f"{under}/{model}/versions/{version}" if version else f"{under}/{model}"
