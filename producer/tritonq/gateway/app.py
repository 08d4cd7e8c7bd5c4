"""Puts the routes behind the API keys, and turns errors into answers."""

from __future__ import annotations

import contextlib
import hashlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tritonq.client.async_client import AsyncClient, unwrap
from tritonq.client.service import JobService
from tritonq.client.steps import Threads
from tritonq.core.errors import TritonqError
from tritonq.gateway.call import Call, json_response
from tritonq.gateway.errors import Refusal
from tritonq.gateway.openapi import document
from tritonq.gateway.routes import ROUTES, Route
from tritonq.gateway.settings import GatewaySettings

_log = logging.getLogger("tritonq")
_BULK_THREADS = 3
_CALLER_LEFT = 499


class Gateway:
    """Nothing here waits for the lifespan, which a mounted app never gets."""

    def __init__(self, client: AsyncClient, settings: GatewaySettings) -> None:
        self._client, self._settings = client, settings
        self._service, self._threads = unwrap(client)
        self._views = {
            _digest(key.get_secret_value()): self._service.for_tenant(name)
            for name, key in settings.keys.items()
        }
        self._bulk_threads = Threads(_BULK_THREADS, "tritonq-bulk")

    def app(self, *, owns_client: bool) -> FastAPI:
        @contextlib.asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[None]:
            yield
            if owns_client:
                await self._client.close()

        app = FastAPI(
            title="tritonq",
            redoc_url=None,
            redirect_slashes=False,
            lifespan=lifespan,
            exception_handlers={HTTPException: _no_route, Exception: _bug},
        )
        for route in ROUTES:
            app.add_route(route.path, self._endpoint(route), [route.method], route.name)
        app.openapi = lambda: document(keys=bool(self._views))  # type: ignore[method-assign]
        return app

    def _endpoint(self, route: Route) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            try:
                service = self._view(request) if route.needs_key and self._views else self._service
                return await route.handler(
                    Call(request, service, self._settings, self._threads, self._bulk_threads)
                )
            except TritonqError as error:
                return _refuse(Refusal.of(error))
            except ClientDisconnect:
                return Response(status_code=_CALLER_LEFT)
            except OSError as error:
                _log.warning("the gateway cannot use a temporary file: %s", error)
                why = f"the gateway cannot use a temporary file ({error.strerror}): make room in its TMPDIR"
                return _refuse(Refusal("overloaded", why))

        return endpoint

    def _view(self, request: Request) -> JobService:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Refusal("unauthorized", "send an API key, as `Authorization: Bearer TOKEN`")
        if (view := self._views.get(_digest(token.strip()))) is None:
            raise Refusal("unauthorized", "the bearer token is none of the gateway's API keys")
        return view


def _digest(token: str) -> bytes:
    """Looking up a hash takes a time that tells nothing about the tokens."""
    return hashlib.sha256(token.encode()).digest()


def _refuse(refusal: Refusal) -> Response:
    return json_response(refusal.body(), refusal.status, refusal.headers)


async def _no_route(request: Request, error: HTTPException) -> Response:
    if error.status_code != 405:
        return _refuse(Refusal("not_found", "no such route: /openapi.json lists them"))
    # The router names only the methods of the first route with this path.
    routes = [route for route in request.app.routes if route.matches(request.scope)[1]]
    allowed = ", ".join(sorted({method for route in routes for method in route.methods}))
    refusal = Refusal("method_not_allowed", f"this route takes {allowed}")
    refusal.headers["Allow"] = allowed
    return _refuse(refusal)


async def _bug(_: Request, __: Exception) -> Response:
    """The server logs the traceback."""
    return _refuse(Refusal("internal_error", "the gateway failed: its log has the cause"))
