"""The HTTP connections to one server. All of a process's calls wait on one event loop, in one thread."""

import asyncio
import contextlib
import io
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

import aiohttp
from yarl import URL

from tritonq.core.per_process import PerProcess
from tritonq.core.settings import MIB
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.failures import CONNECTION_CLOSED, Cause, Failure, TritonError
from tritonq_workers.triton.http.messages import Request, Response
from tritonq_workers.triton.transport import Headers
from tritonq_workers.triton_url import TritonUrl

T = TypeVar("T")
TIMED_OUT = Failure(Cause.TIMEOUT, "Deadline Exceeded", status="DEADLINE_EXCEEDED")
_CONNECT_SECONDS = 5.0
# A call fails if the server closes its connection just as it is sent, and some servers do that after 5 s.
_IDLE_SECONDS, _CHECK_IDLE_SECONDS = 4.0, 60.0
_KEEPALIVE_SECONDS, _KEEPALIVE_PROBES = 3, 3


def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tritonq-http", daemon=True).start()
    return loop


_LOOP = PerProcess(_start_loop)


class Connections:
    """Any thread may call `start` and `close`. The coroutines run on the event loop."""

    def __init__(self, url: TritonUrl, ip: str, settings: ModelSettings) -> None:
        self._url, self._settings, self._loop = url, settings, _LOOP.get()
        self._base = str(url._replace(host=ip))
        self._sessions: dict[bool, aiohttp.ClientSession] = {}
        self._deadlines: set[asyncio.Timeout] = set()
        self._closed = False

    def start(self, work: Callable[[], Awaitable[T]], timeout: float) -> Future[T | Failure]:
        return asyncio.run_coroutine_threadsafe(self.run(work, timeout), self._loop)

    def close(self) -> None:
        """Fails the calls in flight, and any later ones."""
        self._closed = True
        asyncio.run_coroutine_threadsafe(self._close(), self._loop)

    async def run(self, work: Callable[[], Awaitable[T]], timeout: float) -> T | Failure:
        """Returns a failure instead of raising it, because a traceback would keep the tensors alive."""
        failure = TIMED_OUT
        if timeout > 0 and not self._closed:
            deadline = asyncio.timeout(timeout)
            self._deadlines.add(deadline)
            try:
                with contextlib.suppress(TimeoutError):
                    async with deadline:
                        return await work()
            except TritonError as error:
                failure = error.failure
            finally:
                self._deadlines.discard(deadline)
        return CONNECTION_CLOSED if self._closed else failure

    async def send(self, request: Request, credentials: Headers, *, is_check: bool = False) -> Response:
        """Health checks have connections of their own, so that one is as old as the oldest call's."""
        ours = {"host": self._url.authority, "accept-encoding": "identity"}
        headers = ours | dict(credentials) | dict(request.headers)
        try:
            async with self._session(is_check).request(
                request.method,
                URL(self._base + request.path, encoded=True),
                data=_payload(request.body),
                headers=headers,
                allow_redirects=False,  # Another host would get our headers.
                server_hostname=_server_name(headers["host"]) if self._url.scheme == "https" else None,
            ) as response:
                body = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise TritonError(_translated(error)) from None
        # A page may repeat a token without the word "Bearer".
        secrets = tuple(value.rpartition(" ")[2] for name, value in credentials if name != "host")
        line = f"{request.method} {self._url.prefix}{request.path}"
        return Response(response.status, response.headers, body, line, secrets)

    def _session(self, is_check: bool) -> aiohttp.ClientSession:
        if self._closed:
            raise TritonError(CONNECTION_CLOSED)
        if is_check not in self._sessions:
            connector = aiohttp.TCPConnector(
                limit=0,  # The permits bound the calls in flight.
                keepalive_timeout=_CHECK_IDLE_SECONDS if is_check else _IDLE_SECONDS,
                ssl=_tls_context(self._settings) if self._url.scheme == "https" else True,
                socket_factory=self._new_socket,
            )
            self._sessions[is_check] = aiohttp.ClientSession(
                connector=connector,
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
                read_bufsize=4 * MIB,
            )
        return self._sessions[is_check]

    def _new_socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        """TCP's probes keep a firewall from forgetting a connection while its call waits, or notice it."""
        link = socket.socket(*address[:3])
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        seconds = min(3600, max(1, round(self._settings.triton_keepalive or _KEEPALIVE_SECONDS)))
        options = {"TCP_KEEPIDLE": seconds, "TCP_KEEPINTVL": seconds, "TCP_KEEPCNT": _KEEPALIVE_PROBES}
        for name, value in options.items():
            if hasattr(socket, name):  # Not every system has them.
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        return link

    async def _close(self) -> None:
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(self._loop.time())
        for session in self._sessions.values():
            await session.close()


def _payload(body: bytes | None) -> bytes | io.BytesIO | None:
    """aiohttp sends a file in pieces, so that a large body does not hold up the other calls."""
    return io.BytesIO(body) if body and len(body) > MIB else body


def _server_name(host_header: str) -> str | None:
    return URL(f"//{host_header}").raw_host


def _tls_context(settings: ModelSettings) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=settings.triton_ca_file)
    if settings.triton_cert_file:
        context.load_cert_chain(settings.triton_cert_file, settings.triton_key_file, password="")
    return context


def _translated(error: Exception) -> Failure:
    """Only an error's own words are quoted. Its `repr` holds the request's headers."""
    if isinstance(error, aiohttp.ClientConnectorError):
        cause, message = Cause.OUTAGE, f"failed to connect: {error.__cause__ or error}"
    elif isinstance(error, aiohttp.ConnectionTimeoutError):
        cause, message = Cause.OUTAGE, f"failed to connect within {_CONNECT_SECONDS:g} s"
    elif isinstance(error, aiohttp.ClientResponseError):
        cause, message = Cause.DECLINED, "the answer is not HTTP/1.1: check triton_url's scheme and port"
    elif isinstance(error, aiohttp.ServerDisconnectedError):
        cause, message = Cause.CUT_OFF, "the server closed the connection without an answer"
    elif isinstance(error, aiohttp.ClientError):
        cause, message = Cause.CUT_OFF, f"the connection broke: {error}"
    else:
        cause, message = Cause.OUTAGE, f"failed to connect: {error}"
    return Failure(cause, message, status="UNAVAILABLE")
