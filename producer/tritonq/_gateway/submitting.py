"""The two routes that take tensors: one answers with a job, and the other with its result."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from starlette.responses import Response

from tritonq._core import Core
from tritonq._errors import StoreUnavailable
from tritonq._gateway.body import Body, split
from tritonq._gateway.call import Call, json_response
from tritonq._gateway.following import Follower
from tritonq._gateway.inputs import check_limits, job_inputs
from tritonq._gateway.options import job_options
from tritonq._gateway.result import Encoded, Wanted
from tritonq._gateway.schema import InferenceRequest, parse
from tritonq._gateway.sending import send
from tritonq._gateway.transcode import MANY_VALUES, transcode
from tritonq._options import timeout_seconds
from tritonq._settings import MIB
from tritonq._status import status_json
from tritonq._steps import Pause, Steps, call_async

_BULK_BYTES = 8 * MIB
_INFER_RESULT_TTL = 60


class _Submitted(NamedTuple):
    job_id: str
    options: Mapping[str, Any]
    wanted: Wanted


async def submit(call: Call) -> Response:
    job_id = (await _receive(call, {})).job_id
    # The app may be mounted under a prefix.
    location = {"Location": quote(f"{call.request.scope.get('root_path', '')}/v2/jobs/{job_id}")}
    try:
        status = await call.run(Follower(call.client._core, call.wait).status(job_id))
    except StoreUnavailable as error:
        error.job_id = job_id  # It is stored, and the caller must be able to find it.
        raise
    return json_response(status_json(status), 202, location | call.applied)


async def infer(call: Call) -> Response:
    job = await _receive(call, {"deadline": call.settings.infer_timeout, "result_ttl": _INFER_RESULT_TTL})
    return send(call, await call.run(_answer(call.client._core, job)), compress=True)


def _answer(core: Core, job: _Submitted) -> Steps[Encoded]:
    """Giving up cancels the job, unless the caller can come back to it by its key."""
    # The job's deadline ends the wait. The margin only bounds it while Redis is away.
    margin = timeout_seconds(job.options["deadline"]) + core.settings.redis_patience
    try:
        with contextlib.closing(Follower(core, margin).encoded(job.job_id, job.wanted, None)) as steps:
            while isinstance(step := next(steps), Pause):
                yield step
    except GeneratorExit:
        if "idempotency_key" not in job.options:
            with contextlib.suppress(StoreUnavailable):
                core.store.cancel(job.job_id)
        raise
    yield step


async def _receive(call: Call, defaults: Mapping[str, Any]) -> _Submitted:
    with contextlib.closing(Body(call.request.headers, call.settings)) as body:
        async for data in call.request.stream():
            body.add(data)
            while body.busy(at_end=False):
                await call.client._call(body.digest)
        while body.busy(at_end=True):
            await call.client._call(body.digest)
        if body.size > _BULK_BYTES or body.json_values > MANY_VALUES:
            return await call_async(call.bulk_threads, _store, call, body, defaults)
        return await call.client._call(_store, call, body, defaults)


def _store(call: Call, body: Body, defaults: Mapping[str, Any]) -> _Submitted:
    core, path = call.client._core, call.request.path_params
    text, binary = (transcode if body.json_values > MANY_VALUES else split)(body.contents(), body.json_size)
    request = parse(text)
    check_limits(request, core.settings)
    key = call.request.headers.get("Idempotency-Key")
    options = {**defaults, **job_options(request, path.get("version"), key)}
    wanted = _wanted(request, call.quote_int64)
    return _Submitted(core.submit(path["model"], job_inputs(request, text, binary), options), options, wanted)


def _wanted(request: InferenceRequest, quote_int64: bool) -> Wanted:
    binary = bool((request.parameters or {}).get("binary_data_output"))
    own = {each.name: each.parameters and each.parameters.binary_data for each in request.outputs or ()}
    outputs = {name: binary if choice is None else bool(choice) for name, choice in own.items()}
    return Wanted(binary=binary, outputs=outputs, quote_int64=quote_int64, id=request.id)
