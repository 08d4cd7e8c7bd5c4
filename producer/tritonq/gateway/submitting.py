"""The two routes that take tensors: one answers with a job, and the other with its result."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.responses import Response

from tritonq.core.errors import StoreUnavailable
from tritonq.core.settings import MIB
from tritonq.core.status import JobStatus, status_json
from tritonq.gateway.body import Body, split
from tritonq.gateway.call import Call, json_response
from tritonq.gateway.following import Follower
from tritonq.gateway.inputs import check_limits, job_inputs
from tritonq.gateway.options import job_options
from tritonq.gateway.result import Wanted
from tritonq.gateway.schema import InferenceRequest, parse
from tritonq.gateway.sending import send
from tritonq.gateway.transcode import MANY_VALUES, transcode

T = TypeVar("T")
_BULK_BYTES = 8 * MIB
_INFER_RESULT_TTL = 60


class _Asked(NamedTuple):
    model: str
    inputs: object
    options: dict[str, Any]
    request: InferenceRequest


async def submit(call: Call) -> Response:
    service = call.service

    def store(asked: _Asked) -> JobStatus:
        job_id = service.submit(asked.model, asked.inputs, asked.options)
        with _naming(job_id):
            return service.status(job_id)

    status = await _receive(call, store)
    if call.wait and not status.state.final:
        with _naming(status.id):
            status = await call.run(Follower(service, call.wait).status(status.id))
    mounted_at = call.request.scope.get("root_path", "")
    location = {"Location": quote(f"{mounted_at}/v2/jobs/{status.id}")}
    return json_response(status_json(status), 202, location | call.applied)


async def infer(call: Call) -> Response:
    service, quote_int64 = call.service, call.quote_int64

    def store(asked: _Asked) -> tuple[str, dict[str, Any], Wanted]:
        options = {"deadline": call.settings.infer_timeout, "result_ttl": _INFER_RESULT_TTL} | asked.options
        return (
            service.submit(asked.model, asked.inputs, options),
            options,
            _wanted(asked.request, quote_int64),
        )

    job_id, options, wanted = await _receive(call, store)
    # The job's deadline ends the wait. The margin only bounds it while Redis is away.
    follower = Follower(service, options["deadline"] + service.settings.redis_patience)
    try:
        with _naming(job_id):
            encoded = await call.run(follower.encoded(job_id, wanted, None))
    except (ClientDisconnect, asyncio.CancelledError):
        if "idempotency_key" not in options:  # Nobody can come back for it.
            with contextlib.suppress(StoreUnavailable):
                await call.threads.call(service.store.cancel, job_id)
        raise
    return send(call, encoded, compress=True)


@contextlib.contextmanager
def _naming(job_id: str) -> Iterator[None]:
    """The job is stored, so the caller must be able to find it whatever happens next."""
    try:
        yield
    except StoreUnavailable as error:
        error.job_id = job_id
        raise


async def _receive(call: Call, store: Callable[[_Asked], T]) -> T:
    """Reads the body, and in one trip to a thread decodes it and hands it to `store`."""
    with contextlib.closing(Body(call.request.headers, call.settings)) as body:
        async for data in call.request.stream():
            body.add(data)
            while body.busy(at_end=False):
                await call.threads.call(body.digest)
        while body.busy(at_end=True):
            await call.threads.call(body.digest)
        bulky = body.size > _BULK_BYTES or body.json_values > MANY_VALUES
        threads = call.bulk_threads if bulky else call.threads
        return await threads.call(lambda: store(_decode(call, body)))


def _decode(call: Call, body: Body) -> _Asked:
    text, binary = (transcode if body.json_values > MANY_VALUES else split)(body.contents(), body.json_size)
    request, path = parse(text), call.request.path_params
    check_limits(request, call.service.settings)
    options = job_options(request, path.get("version"), call.request.headers.get("Idempotency-Key"))
    return _Asked(path["model"], job_inputs(request, text, binary), options, request)


def _wanted(request: InferenceRequest, quote_int64: bool) -> Wanted:
    binary = bool((request.parameters or {}).get("binary_data_output"))
    own = {each.name: each.parameters and each.parameters.binary_data for each in request.outputs or ()}
    outputs = {name: binary if choice is None else bool(choice) for name, choice in own.items()}
    return Wanted(binary=binary, outputs=outputs, quote_int64=quote_int64, id=request.id)
