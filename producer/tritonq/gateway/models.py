"""Triton's routes about models and health, answered from what the workers publish."""

from __future__ import annotations

import asyncio
from importlib.metadata import version

from starlette.responses import Response

from tritonq.client.service import ModelInfo
from tritonq.core.errors import StoreUnavailable
from tritonq.core.text import did_you_mean
from tritonq.gateway.call import Call, json_response
from tritonq.gateway.errors import Refusal
from tritonq.store import catalog
from tritonq.store.connection import Connection

VERSION = version("tritonq")
_PROBE_SECONDS = 5
_NO_WORKER = "no worker is running: start one with `tritonq worker`"


async def server(_: Call) -> Response:
    extensions = ["binary_tensor_data", "model_configuration", "parameters", "jobs"]
    return json_response({"name": "tritonq", "version": VERSION, "extensions": extensions})


async def live(_: Call) -> Response:
    return json_response({"live": True})


async def ready(call: Call) -> Response:
    """It needs no key, so its reasons name no address."""
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            problem = await call.threads.call(_why_not_ready, call.service.redis)
    except (StoreUnavailable, TimeoutError):
        problem = "Redis does not answer: run `tritonq doctor`"
    if problem:
        raise Refusal("not_ready", problem)
    return json_response({"ready": True})


async def metadata(call: Call) -> Response:
    return json_response((await _model(call)).metadata)


async def config(call: Call) -> Response:
    return json_response((await _model(call)).config)


async def model_ready(call: Call) -> Response:
    model = await _model(call)
    if not model.ready:
        raise _not_ready(model)
    if problem := await call.threads.call(_why_not_ready, call.service.redis):
        raise Refusal("not_ready", problem)
    return json_response({"name": model.name, "ready": True})


def _why_not_ready(redis: Connection) -> str | None:
    redis.pipeline([("PING",)], patience=0)
    if not catalog.workers(redis):
        return _NO_WORKER
    if not any(replica["up"] for replica in catalog.replicas(redis).values()):
        return "the workers reach no Triton: run `tritonq doctor`"
    return None


async def _model(call: Call) -> ModelInfo:
    name, wanted = call.request.path_params["model"], call.request.path_params.get("version")
    models = {model.name: model for model in await call.threads.call(call.service.models)}
    if name not in models:
        hint = did_you_mean(name[:80], models) if models else ", nor any other: is one running?"
        raise Refusal("model_not_found", f"no worker has seen a model {name!r:.80}{hint}")
    model = models[name]
    if not model.config or (wanted and not model.ready):
        raise _not_ready(model)
    if wanted and wanted not in model.versions:
        versions = ", ".join(model.versions)
        raise Refusal("model_not_found", f"model {name!r} has no version {wanted!r:.40}, only {versions}")
    return model


def _not_ready(model: ModelInfo) -> Refusal:
    return Refusal("not_ready", f"no Triton has model {model.name!r} ready: see `tritonq models`")
