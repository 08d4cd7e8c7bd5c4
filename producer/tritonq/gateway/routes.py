"""The route table, from which both the app and its OpenAPI document are built."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from starlette.responses import Response

from tritonq.gateway import jobs, models, submitting
from tritonq.gateway.call import Call


class Route(NamedTuple):
    name: str
    method: str
    path: str
    handler: Callable[[Call], Awaitable[Response]]
    needs_key: bool = True


def _of_model(
    name: str, method: str, end: str, handler: Callable[[Call], Awaitable[Response]]
) -> list[Route]:
    return [
        Route(name, method, "/v2/models/{model}" + end, handler),
        Route(f"{name}_of_version", method, "/v2/models/{model}/versions/{version}" + end, handler),
    ]


ROUTES = [
    *_of_model("submit", "POST", "/jobs", submitting.submit),
    *_of_model("infer", "POST", "/infer", submitting.infer),
    Route("result", "GET", "/v2/jobs/{id}/result", jobs.result),
    Route("status", "GET", "/v2/jobs/{id}", jobs.status),
    Route("events", "GET", "/v2/jobs/{id}/events", jobs.events),
    Route("cancel", "POST", "/v2/jobs/{id}/cancel", jobs.cancel),
    Route("retry", "POST", "/v2/jobs/{id}/retry", jobs.retry),
    Route("delete", "DELETE", "/v2/jobs/{id}", jobs.delete),
    Route("jobs", "GET", "/v2/jobs", jobs.page),
    *_of_model("metadata", "GET", "", models.metadata),
    *_of_model("config", "GET", "/config", models.config),
    *_of_model("model_ready", "GET", "/ready", models.model_ready),
    Route("server", "GET", "/v2", models.server),
    Route("live", "GET", "/v2/health/live", models.live, needs_key=False),
    Route("ready", "GET", "/v2/health/ready", models.ready, needs_key=False),
]
