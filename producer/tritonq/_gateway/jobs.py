"""The routes under /v2/jobs."""

from __future__ import annotations

from starlette.responses import Response, StreamingResponse

from tritonq._gateway import events as sse
from tritonq._gateway.call import Call, json_response
from tritonq._gateway.errors import invalid
from tritonq._gateway.following import Follower
from tritonq._gateway.result import Wanted
from tritonq._gateway.sending import BINARY, accepted, send
from tritonq._status import status_json
from tritonq._steps import iterate_async

LAST_ROW = 2**31 - 1
PAGE, LARGEST_PAGE = 100, 1000


async def status(call: Call) -> Response:
    found = await call.run(Follower(call.client._core, call.wait).status(call.job_id))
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
    encoded = await call.run(Follower(call.client._core, call.wait).encoded(call.job_id, wanted, 409))
    # Most clients offer gzip unasked, and on raw floats it costs much time to save little.
    return send(call, encoded, compress=not wanted.binary)


async def events(call: Call) -> Response:
    call.allow_query("int64")
    core = call.client._core
    job = await call.client._call(core.snapshot, call.job_id)
    cursor = sse.resume_at(call.request.headers.get("Last-Event-ID", ""), job)
    if cursor is None:
        return Response(status_code=204)  # It tells an EventSource to stop reconnecting.
    steps = sse.encode(Follower(core).news(call.job_id, cursor), quote_int64=call.quote_int64)
    return StreamingResponse(
        iterate_async(call.client._threads.get(), steps),
        headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"},
        media_type="text/event-stream",
    )


async def cancel(call: Call) -> Response:
    return json_response(status_json(await call.client.job(call.job_id).cancel()))


async def retry(call: Call) -> Response:
    return json_response(status_json(await call.client.job(call.job_id).retry()))


async def delete(call: Call) -> Response:
    await call.client.job(call.job_id).delete()
    return Response(status_code=204)


async def page(call: Call) -> Response:
    call.allow_query("state", "model", "limit", "after")
    query, limit = call.request.query_params, call.number("limit", 1, LARGEST_PAGE) or PAGE
    found = await call.client.jobs(query.get("state"), query.get("model"), limit + 1, query.get("after"))
    listed = await call.client._call(lambda: [status_json(each) for each in found[:limit]])
    return json_response({"jobs": listed, "next": found[limit - 1].id if len(found) > limit else None})
