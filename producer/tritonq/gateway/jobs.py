"""The routes under /v2/jobs."""

from __future__ import annotations

from starlette.responses import Response, StreamingResponse

from tritonq.core.status import status_json
from tritonq.gateway import events as sse
from tritonq.gateway.call import Call, json_response
from tritonq.gateway.errors import invalid
from tritonq.gateway.following import Follower
from tritonq.gateway.result import Wanted
from tritonq.gateway.sending import BINARY, accepted, send

LAST_ROW = 2**31 - 1
PAGE, LARGEST_PAGE = 100, 1000


async def status(call: Call) -> Response:
    found = await call.run(Follower(call.service, call.wait).status(call.job_id))
    return json_response(status_json(found), headers=call.applied)


async def result(call: Call) -> Response:
    call.allow_query("start", "stop", "partial", "int64")
    wanted = Wanted(
        start=call.number("start", 0, LAST_ROW) or 0,
        stop=call.number("stop", 0, LAST_ROW),
        partial=call.flag("partial"),
        binary=accepted(call.request.headers.get("Accept", ""))[:1] == [BINARY],
        quote_int64=call.quote_int64,
        id=call.job_id,
    )
    if wanted.stop is not None and wanted.stop < wanted.start:
        raise invalid("stop is below start: the rows are those from start up to, but without, stop")
    encoded = await call.run(Follower(call.service, call.wait).encoded(call.job_id, wanted, 409))
    # Most clients offer gzip unasked, and on raw floats it costs much time to save little.
    return send(call, encoded, compress=not wanted.binary)


async def events(call: Call) -> Response:
    call.allow_query("int64")
    service = call.service
    job = await call.threads.call(service.snapshot, call.job_id)
    cursor = sse.resume_at(call.request.headers.get("Last-Event-ID", ""), job)
    if cursor is None:
        return Response(status_code=204)  # It tells an EventSource to stop reconnecting.
    steps = sse.encode(Follower(service).news(call.job_id, cursor), quote_int64=call.quote_int64)
    return StreamingResponse(
        call.threads.iterate(steps),
        headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"},
        media_type="text/event-stream",
    )


async def cancel(call: Call) -> Response:
    return json_response(status_json(await call.threads.call(call.service.cancel, call.job_id)))


async def retry(call: Call) -> Response:
    return json_response(status_json(await call.threads.call(call.service.retry, call.job_id)))


async def delete(call: Call) -> Response:
    await call.threads.call(call.service.delete, call.job_id)
    return Response(status_code=204)


async def page(call: Call) -> Response:
    call.allow_query("state", "model", "limit", "after")
    query, limit = call.request.query_params, call.number("limit", 1, LARGEST_PAGE) or PAGE
    found = await call.threads.call(
        call.service.jobs, query.get("state"), query.get("model"), limit + 1, query.get("after")
    )
    listed = await call.threads.call(lambda: [status_json(each) for each in found[:limit]])
    return json_response({"jobs": listed, "next": found[limit - 1].id if len(found) > limit else None})
