"""Calls Triton over HTTP/1.1, with a connection for each call in flight."""

from __future__ import annotations

import asyncio
import logging
import time
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.bursts import AllCalls, joined, requests_in
from tritonq_workers.triton.credentials import Credentials
from tritonq_workers.triton.failures import CANCELED, Failure, TritonError, classify
from tritonq_workers.triton.health import silence_seconds
from tritonq_workers.triton.http import inference, management
from tritonq_workers.triton.http.connections import TIMED_OUT, Connections
from tritonq_workers.triton.http.errors import inference_failure
from tritonq_workers.triton.http.messages import Request, Response
from tritonq_workers.triton.transport import Headers, InferRequest, InferResponse, Pending
from tritonq_workers.triton_url import TritonUrl

T = TypeVar("T")
_log = logging.getLogger(__name__)


class HttpTransport:
    def __init__(self, url: TritonUrl, ip: str, settings: ModelSettings) -> None:
        """Connects to `ip`. The URL's host goes into `Host`, and the server's certificate has to match it."""
        self._url, self._ip, self._settings = url, ip, settings
        self._credentials = Credentials(settings)
        self._watch: asyncio.Task[Any] | None = None
        self._open()

    def infer(self, request: InferRequest, timeout: float) -> Pending[InferResponse]:
        if request.batches > 1:
            return AllCalls([self.infer(each, timeout) for each in requests_in(request)], joined)
        connections, headers = self._connections, self._credentials.headers()
        encoded = inference.encode_request(request, self._settings.triton_compression)
        future = connections.start(partial(_infer, connections, encoded, headers), timeout)
        return _Pending(future, inference.decode_response)

    def open_stream(self, headers: Headers, timeout: float) -> NoReturn:
        raise TritonError(classify("UNIMPLEMENTED", "Triton has no streams over HTTP"))

    def manage(self, method: str, fields: Mapping[str, Any], timeout: float) -> _Pending[Any]:
        connections = self._connections
        work = partial(_manage, connections, method, fields, self._credentials.headers())
        future = connections.start(partial(self._watched, work) if method == "ServerLive" else work, timeout)
        return _Pending(future, lambda message: message)

    def reconnect(self) -> None:
        close_old = self._close
        self._open()
        close_old()

    def close(self) -> None:
        self._close()

    def _open(self) -> None:
        self._connections = Connections(self._url, self._ip, self._settings)
        # Commands drop a transport without closing it, which aiohttp would complain of.
        self._close = weakref.finalize(self, self._connections.close)

    async def _watched(self, check: Callable[[], Any]) -> Any:
        """Keeps a health check waiting after its caller has given up, and shares it with the next callers.

        The next check would otherwise get a new connection, and an answer, while the calls in flight hang.
        """
        if self._watch is None or self._watch.done():
            self._watch = asyncio.create_task(self._reconnect_if_silent(check))
        return await asyncio.shield(self._watch)

    async def _reconnect_if_silent(self, check: Callable[[], Any]) -> Any:
        seconds = silence_seconds(self._settings.triton_keepalive)
        if (answer := await self._connections.run(check, seconds)) is TIMED_OUT:
            address = self._url.replica_address(self._ip)
            _log.warning("Triton at %s was silent for %g s: reconnecting", address, seconds)
            self.reconnect()
        return answer


async def _infer(connections: Connections, request: Request, credentials: Headers) -> Response:
    sent_at = time.monotonic()
    response = await connections.send(request, credentials)
    if response.status != 200:
        raise TritonError(inference_failure(response, time.monotonic() - sent_at))
    return response


async def _manage(
    connections: Connections, method: str, fields: Mapping[str, Any], credentials: Headers
) -> Any:
    request, is_check = management.encode_request(method, fields), method in ("ServerLive", "ModelInfer")
    return management.decode_response(method, await connections.send(request, credentials, is_check=is_check))


class _Pending(Generic[T]):
    def __init__(self, future: Future[Any], decode: Callable[[Any], T]) -> None:
        self._future, self._decode = future, decode

    def result(self) -> T:
        try:
            answer = self._future.result()
        except CancelledError:
            answer = CANCELED
        if isinstance(answer, Failure):
            raise TritonError(answer)
        return self._decode(answer)

    def done(self) -> bool:
        return self._future.done()

    def cancel(self) -> None:
        self._future.cancel()

    def on_done(self, callback: Callable[[], object]) -> None:
        # A future keeps its callbacks, and the cycle through ours would keep the tensors until a collection.
        once = [callback]
        self._future.add_done_callback(lambda _: once.pop()())
