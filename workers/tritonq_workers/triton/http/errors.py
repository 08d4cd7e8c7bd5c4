"""Turns an HTTP error into a `Failure`, with the gRPC status that stands for the same thing.

An error comes from Triton or from a proxy in front of it. A proxy's page is a reason to wait and says nothing
about a row, unless it reports that the request was too large, took too long or lost its server.
"""

from dataclasses import replace
from http.client import responses

import msgspec

from tritonq.core.text import one_line
from tritonq_workers.triton.failures import Cause, Failure, classify
from tritonq_workers.triton.http.messages import Response

_TRITONS_STATUSES = {
    400: "INVALID_ARGUMENT",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    500: "INTERNAL",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
}
_LOGIN = "check triton_token_file and triton_headers"
_ROUTE = "check the host and the path in triton_url, and the proxy's routes"
_PAGES = {
    401: (Cause.OUTAGE, "UNAUTHENTICATED", _LOGIN),
    # A firewall may forbid one chunk for what it holds, so the jobs in it must be able to go on apart.
    403: (Cause.DECLINED, "PERMISSION_DENIED", _LOGIN),
    404: (Cause.DECLINED, "UNIMPLEMENTED", _ROUTE),
    405: (Cause.DECLINED, "UNIMPLEMENTED", _ROUTE),
    413: (Cause.TOO_LARGE, "RESOURCE_EXHAUSTED", "raise the proxy's limit, or lower max_chunk_bytes"),
    429: (Cause.BUSY, "UNAVAILABLE", ""),
    502: (Cause.CUT_OFF, "UNAVAILABLE", ""),
}
_LONGEST_QUOTE, _SHORTEST_SECRET = 300, 4
_SHORTEST_PROXY_TIMEOUT = 1.0


class _TritonsError(msgspec.Struct, forbid_unknown_fields=True):
    error: str


def failure_of(response: Response) -> Failure:
    text = response.body.decode(errors="replace")
    if response.status in _TRITONS_STATUSES and (message := _tritons_message(text)):
        return classify(_TRITONS_STATUSES[response.status], message)
    message = _describe(response, text)
    if response.status == 503:  # Envoy's text tells whether Triton got the call, as it does over gRPC.
        failure = classify("UNAVAILABLE", text)
        return replace(failure, message=message, from_proxy=not failure.cause.is_crash)
    if 300 <= response.status < 400:
        target = one_line(response.headers.get("location", "")).partition("?")[0]
        message += f": it redirects to {target}, and no redirect is followed: correct triton_url or the token"
    cause, status, remedy = _PAGES.get(response.status, (Cause.DECLINED, "UNAVAILABLE", ""))
    return Failure(cause, f"{message}: {remedy}" if remedy else message, status=status, from_proxy=True)


def inference_failure(response: Response, seconds: float) -> Failure:
    """A 504 counts as the model's timeout, unless it came too soon for that."""
    failure = failure_of(response)
    if response.status != 504 or seconds < _SHORTEST_PROXY_TIMEOUT:
        return failure
    message = f"{failure.message} after {seconds:.0f} s: raise the proxy's timeout above request_timeout"
    return replace(failure, cause=Cause.TIMEOUT, message=message)


def not_tritons(response: Response) -> Failure:
    """Returns the failure for a successful response that cannot be read, such as a login page."""
    message = f"the answer to {response.request_line} is not in Triton's form: {_ROUTE}"
    return Failure(Cause.DECLINED, message, status="UNAVAILABLE", from_proxy=True)


def _tritons_message(text: str) -> str | None:
    try:
        message = msgspec.json.decode(text, type=_TritonsError).error
    except msgspec.DecodeError:
        return None
    # That is Triton's answer to a path that it does not know, which says nothing about a model.
    return None if message == "Not Found" else message or "an error with no text"


def _describe(response: Response, text: str) -> str:
    """Quotes a plain or JSON page, which often names the cause. An HTML page only repeats the status."""
    status = f"HTTP {response.status} {responses.get(response.status, '')}".rstrip()
    for secret in response.secrets:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    text = " ".join(text.split())[:_LONGEST_QUOTE]
    quote = f" ({one_line(text)})" if text and not text.startswith("<") else ""
    return f"{status} for {response.request_line}{quote}"
