"""A job's news as server-sent events.

An event's id counts the decoupled responses sent so far. The last event's id also names the run that ended.
"""

from __future__ import annotations

import contextlib
import re

from tritonq.client.steps import Pause, Steps
from tritonq.core.errors import TritonqError
from tritonq.core.status import status_json
from tritonq.gateway import values
from tritonq.gateway.errors import HttpError, invalid
from tritonq.gateway.following import News
from tritonq.gateway.result import response_json
from tritonq.store.jobs import Snapshot

_EVENT_ID = re.compile(r"([0-9]{1,13})(?:-end-([0-9]{1,13}))?")


def resume_at(last_event_id: str, job: Snapshot) -> int | None:
    """The cursor to go on from, or None if the caller has seen it all."""
    match = _EVENT_ID.fullmatch(last_event_id or "0")
    if not match or int(match[1]) > job.record.get("responses", 0):
        raise invalid(f"Last-Event-ID must be the id of an event of this job, not {last_event_id!r:.40}")
    return None if job.ended and match[2] == str(job.record["run"]) else int(match[1])


def encode(steps: Steps[News], *, quote_int64: bool) -> Steps[bytes]:
    try:
        with contextlib.closing(steps):
            for step in steps:
                yield step if isinstance(step, Pause) else _events(step, quote_int64) or b": waiting\n\n"
    except TritonqError as error:
        yield b"event: error\ndata: %b\n\n" % values.dumps(HttpError.of(error).body())


def _events(news: News, quote_int64: bool) -> bytes:
    events = []
    for cursor, piece, attempt in news.responses:
        tensors = [values.tensor_json(*each, quote_int64=quote_int64) for each in piece.tensors.items()]
        failure = {"error": piece.errors[0][1]} if piece.errors else {}
        data = response_json(piece, attempt, tensors, final=piece.response["final"], **failure)
        events.append(_event("response", str(cursor), data))
    if status := news.status:
        data = values.dumps(status_json(status))
        if status.state.final:
            events.append(_event("end", f"{news.cursor}-end-{status.run}", data))
        else:
            events.append(_event("progress", str(news.cursor), data))
    return b"".join(events)


def _event(kind: str, event_id: str, data: bytes) -> bytes:
    return b"event: %b\nid: %b\ndata: %b\n\n" % (kind.encode(), event_id.encode(), data)
