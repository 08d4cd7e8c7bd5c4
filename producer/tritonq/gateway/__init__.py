"""The HTTP gateway as an ASGI app, to serve or to mount in your own. It needs the [gateway] extra."""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI

from tritonq.client.async_client import AsyncClient
from tritonq.core.errors import InvalidSettings
from tritonq.gateway.app import Gateway
from tritonq.gateway.settings import GatewaySettings

__all__ = ["create_app"]


def create_app(client: AsyncClient | None = None, **settings: Any) -> FastAPI:
    """`settings` override the `[gateway]` table. With no `client`, the app makes one of its own."""
    if not isinstance(client, AsyncClient | None):
        raise InvalidSettings(f"create_app takes an AsyncClient, not a {type(client).__name__}")
    return Gateway(client or AsyncClient(), GatewaySettings.load(**settings)).app(owns_client=client is None)
