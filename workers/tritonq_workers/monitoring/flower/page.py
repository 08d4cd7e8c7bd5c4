"""What our pages share: Flower's login, the way to the store, and their guards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from flower.views import BaseHandler
from tornado import web

from tritonq.client.service import JobService
from tritonq.core.errors import InvalidInput, JobNotFound, TritonqError

T = TypeVar("T")
_POLICY = "default-src 'self'; img-src 'self' data:; form-action 'self'; frame-ancestors 'self'"


class Page(BaseHandler):  # type: ignore[misc]
    @web.authenticated
    def prepare(self) -> None:
        """Every request to a subclass needs Flower's login, if it has one."""

    @property
    def core(self) -> JobService:
        core: JobService = self.settings["core"]
        return core

    async def ask(self, function: Callable[..., T], *args: Any) -> T:
        """Calls the store off the event loop. Its errors become error pages."""
        try:
            return await self.settings["threads"].call(function, *args)
        except TritonqError as error:
            status = (
                404 if isinstance(error, JobNotFound) else 400 if isinstance(error, InvalidInput) else 503
            )
            raise web.HTTPError(status, "%r", str(error)) from error

    def parameter(self, name: str) -> str | None:
        """As it was sent. Flower's `get_argument` escapes it, and our templates would do so again."""
        return self.get_argument(name, escape=False) or None

    def set_default_headers(self) -> None:
        # Not Flower's own, which let other sites read the pages once its API is opened.
        self.set_header("Content-Security-Policy", _POLICY)
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Cache-Control", "no-store")

    def check_xsrf_cookie(self) -> None:
        """Flower checks nothing unless it has a login, though any site can post to a loopback port.

        The token alone is not enough, because another port of the same host can read and set its cookie.
        """
        site, origin = (self.request.headers.get(name) for name in ("Sec-Fetch-Site", "Origin"))
        if site != "same-origin" and (site or (origin and urlsplit(origin).netloc != self.request.host)):
            raise web.HTTPError(403, "The request came from another site")
        web.RequestHandler.check_xsrf_cookie(self)

    def write_error(self, status_code: int, **details: Any) -> None:
        cause = details["exc_info"][1].__cause__ if "exc_info" in details else None
        if isinstance(cause, TritonqError):
            self.explain(str(cause))
        else:
            super().write_error(status_code, **details)

    def explain(self, problem: str) -> None:
        self.render("problem.html", problem=problem)
