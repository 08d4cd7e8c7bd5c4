"""Posts a notification, signed per Standard Webhooks.

We open the socket ourselves, so that we connect to the very address that passed the allow list. The request
goes through `http.client`, because it follows no redirects and uses no proxies.
"""

import base64
import contextlib
import http.client
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from string import punctuation
from urllib.parse import SplitResult, quote, unquote_to_bytes, urlsplit

from standardwebhooks import Webhook

from tritonq.core.errors import InvalidSettings
from tritonq.core.options import to_json
from tritonq.core.record import Snapshot
from tritonq.core.status import status_json
from tritonq.store.outbox import Notification
from tritonq_workers.notifications import Undelivered
from tritonq_workers.notifications.settings import WebhookSettings, signing_key
from tritonq_workers.notifications.targets import AllowList


class Webhooks:
    def __init__(self, settings: WebhookSettings) -> None:
        self._settings = settings
        self._signers = [Webhook(signing_key(secret)) for secret in settings.secret]
        self._allowed = AllowList(settings.allow)
        self._tls = ssl.create_default_context()
        try:
            if settings.ca_file:
                self._tls.load_verify_locations(settings.ca_file)
        except OSError:
            raise InvalidSettings(
                f"setting webhooks.ca_file: {settings.ca_file} holds no readable PEM certificate"
            ) from None

    def send(self, notification: Notification) -> None:
        if not self._signers:
            raise Undelivered("the worker has no secret to sign it with: set TRITONQ_WEBHOOKS_SECRET")
        url, body = urlsplit(notification.job.notify["webhook"]), _body(notification)
        deadline = time.monotonic() + self._settings.timeout
        try:
            response = self._post(url, self._headers(notification, url, body), body, deadline)
        except (OSError, http.client.HTTPException) as error:
            late = time.monotonic() >= deadline
            raise Undelivered(
                f"the receiver did not answer within {self._settings.timeout:g} s" if late else _cause(error)
            ) from None
        _check(response)

    def _headers(self, notification: Notification, url: SplitResult, body: str) -> dict[str, str]:
        now = datetime.now(UTC)
        signatures = [signer.sign(notification.id, now, body) for signer in self._signers]
        headers = {
            "Host": url.netloc.rpartition("@")[2],
            "Connection": "close",
            "Content-Type": "application/json",
            "User-Agent": "tritonq",
            "webhook-id": notification.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signatures),
        }
        if url.username or url.password:
            login = unquote_to_bytes(f"{url.username}:{url.password or ''}")
            headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        return headers

    def _post(
        self, url: SplitResult, headers: dict[str, str], body: str, deadline: float
    ) -> http.client.HTTPResponse:
        """Returns the closed response. Its body is never read."""
        host, secure = url.hostname or "", url.scheme == "https"
        port = url.port or (443 if secure else 80)
        target = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), safe=punctuation)
        with _connect(self._addresses(host), port, deadline) as link, _cut_at(deadline, link):
            link.settimeout(None)
            with contextlib.closing(http.client.HTTPConnection(host, port)) as connection:
                connection.sock = self._tls.wrap_socket(link, server_hostname=host) if secure else link
                connection.request("POST", target, body.encode(), headers)
                with connection.getresponse() as response:
                    return response

    def _addresses(self, host: str) -> list[str]:
        if not host.isascii():
            raise Undelivered("the URL's host is not ASCII: write it in its xn-- form", final=True)
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except UnicodeError:
            raise Undelivered("the URL's host is not a valid name", final=True) from None
        if permitted := self._allowed.permitted(host, (str(entry[4][0]) for entry in found)):
            return permitted
        raise Undelivered(
            "the URL leads to a private, loopback or link-local address: to permit it, list it in the "
            "workers' TRITONQ_WEBHOOKS_ALLOW",
            final=True,
        )


def _body(notification: Notification) -> str:
    status = status_json(Snapshot(notification.job, now_ms=0).status())
    del status["deliveries"]  # The status was copied before any delivery began, so these are stale.
    return to_json({"type": f"job.{status['state']}", "timestamp": status["finished_at"], "data": status})


def _connect(addresses: list[str], port: int, deadline: float) -> socket.socket:
    """Tries each address for a share of the time left, so that a dead one cannot use it all."""
    problem: OSError = TimeoutError()
    for tried, address in enumerate(addresses):
        if (left := deadline - time.monotonic()) > 0:
            try:
                return socket.create_connection((address, port), left / (len(addresses) - tried))
            except OSError as error:
                problem = error
    raise problem


@contextlib.contextmanager
def _cut_at(deadline: float, link: socket.socket) -> Iterator[None]:
    """Shuts the socket down at the deadline. Its own timeout would restart with each byte received."""
    with link.dup() as handle:  # Wrapping the original in TLS detaches it.

        def cut() -> None:
            with contextlib.suppress(OSError):
                handle.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(deadline - time.monotonic(), cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            cut()  # Closing is not enough where a prefork child has inherited the socket.


def _cause(error: Exception) -> str:
    """Describes the error without quoting the receiver's answer or the URL, which may hold a secret."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"the receiver's certificate is not trusted: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return f"TLS with the receiver failed ({error.reason}): see that it serves https on this port"
    if isinstance(error, OSError):
        return f"the receiver cannot be reached: {error.strerror or 'it hung up without an answer'}"
    return "the receiver's answer is not HTTP"


def _check(response: http.client.HTTPResponse) -> None:
    status = response.status
    if 200 <= status < 300:
        return
    advice = ", and redirects are not followed: give the final URL" if 300 <= status < 400 else ""
    wait = response.getheader("Retry-After", "")
    raise Undelivered(
        f"the receiver answered {status}{advice}",
        final=status == http.client.GONE,
        retry_after=float(wait) if wait.isdecimal() else 0,
    )
