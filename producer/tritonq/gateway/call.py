"""One HTTP request, as the routes see it."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tritonq.client.service import JobService, checked_id
from tritonq.client.steps import Steps, Threads
from tritonq.core.text import did_you_mean
from tritonq.gateway.errors import invalid
from tritonq.gateway.settings import GatewaySettings
from tritonq.gateway.values import dumps

T = TypeVar("T")
_WAIT = re.compile(r'(?:^|,)\s*wait\s*=\s*"?([0-9]+(?:\.[0-9]+)?)', re.IGNORECASE)
_FLAGS = {"": True, "true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Call:
    request: Request
    service: JobService
    """It sees only what the caller's key may."""
    settings: GatewaySettings
    threads: Threads
    bulk_threads: Threads
    """For work that grows with a request, which must not fill the client's own threads."""

    @property
    def job_id(self) -> str:
        return checked_id(self.request.path_params["id"])

    @property
    def wait(self) -> float:
        """The seconds of `Prefer: wait=N`. RFC 7240 has us ignore a preference that makes no sense."""
        match = _WAIT.search(",".join(self.request.headers.getlist("Prefer")))
        return min(float(match[1]), self.settings.max_wait) if match else 0

    @property
    def applied(self) -> dict[str, str]:
        return {"Preference-Applied": f"wait={wait:g}"} if (wait := self.wait) else {}

    @property
    def quote_int64(self) -> bool:
        form = self.request.query_params.get("int64", "number")
        if form not in ("number", "string"):
            raise invalid(f"int64 must be number or string, not {form!r:.40}")
        return form == "string"

    def allow_query(self, *names: str) -> None:
        """A mistyped filter must not pass for none."""
        for name in self.request.query_params.keys() - names:
            hint = did_you_mean(name[:40], names)
            raise invalid(f"unknown query parameter {name!r:.40}{hint}: this route takes {', '.join(names)}")

    def number(self, name: str, least: int, most: int) -> int | None:
        text = self.request.query_params.get(name)
        if text is None:
            return None
        if not (text.isascii() and text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise invalid(f"{name} must be a whole number from {least} to {most:,}, not {text!r:.40}")
        return int(text)

    def flag(self, name: str) -> bool:
        text = self.request.query_params.get(name, "false")
        if text.lower() not in _FLAGS:
            raise invalid(f"{name} must be true or false, not {text!r:.40}")
        return _FLAGS[text.lower()]

    async def run(self, steps: Steps[T]) -> T:
        """Runs an operation for as long as the caller stays. The request's body must have been read."""

        async def end_at_disconnect() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            scope.reschedule(0)

        try:
            async with asyncio.timeout(None) as scope:
                listener = asyncio.create_task(end_at_disconnect())
                try:
                    return await self.threads.run(steps)
                finally:
                    listener.cancel()
        except TimeoutError:
            if scope.expired():
                raise ClientDisconnect from None
            raise


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dumps(body), status, headers, "application/json")
