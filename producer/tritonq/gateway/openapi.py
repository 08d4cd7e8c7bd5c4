"""The OpenAPI document. A request's and a status's schemas come from the types that the code uses."""

from __future__ import annotations

import functools
import re
from typing import Any

from pydantic import TypeAdapter

from tritonq.core.status import JobState, JobStatus
from tritonq.core.tensors import DTYPES
from tritonq.gateway.body import JSON_LENGTH
from tritonq.gateway.jobs import LARGEST_PAGE, LAST_ROW, PAGE
from tritonq.gateway.models import VERSION
from tritonq.gateway.routes import ROUTES, Route
from tritonq.gateway.schema import InferenceRequest
from tritonq.gateway.sending import BINARY

Json = dict[str, Any]
_TEXT: Json = {"type": "string"}
_NAME = _TEXT | {"minLength": 1, "maxLength": 256}
_FLAG: Json = {"type": "boolean"}
_COUNT: Json = {"type": "integer", "minimum": 0}
_SECONDS: Json = {"type": "number", "exclusiveMinimum": 0}
_FREE: Json = {"type": "object"}
_BYTES = {"schema": _TEXT | {"contentMediaType": BINARY}}


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _list(item: Json) -> Json:
    return {"type": "array", "items": item}


def _object(required: Json, **optional: Json) -> Json:
    fields = {"properties": required | optional, "additionalProperties": False}
    return _FREE | fields | ({"required": list(required)} if required else {})


def _answer(description: str, schema: Json, *headers: str, binary: bool = False) -> Json:
    content = {"application/json": {"schema": schema}} | ({BINARY: _BYTES} if binary else {})
    return {
        "description": description,
        "content": content,
        "headers": {h: {"schema": _TEXT} for h in headers},
    }


def _parameter(place: str, name: str, schema: Json, description: str) -> Json:
    return {
        "in": place,
        "name": name,
        "required": place == "path",
        "schema": schema,
        "description": description,
    }


_TENSOR = {"name": _TEXT, "datatype": {"enum": list(DTYPES)}}
_SCHEMAS = {
    "Error": _object({"error": _TEXT, "code": _TEXT}, job_id=_TEXT),
    "Options": _object(
        {},
        version={"type": ["integer", "string"]},
        outputs=_list(_NAME),
        parameters=_FREE,
        batch_size=_COUNT | {"minimum": 1},
        priority={"enum": ["high", "normal", "low"]},
        deadline=_SECONDS,
        result_ttl=_SECONDS,
        on_row_error={"enum": ["fail", "skip"]},
        sequence_ids=_list({"type": ["integer", "string"]}),
        keep_sequence_ids=_FLAG,
        webhook=_TEXT | {"format": "uri"},
        idempotency_key=_NAME,
        metadata=_FREE,
    ),
    "Output": _object(
        _TENSOR | {"shape": _list(_COUNT)},
        row_shapes=_list(_list(_COUNT)),
        data=_list({"anyOf": [{"type": ["number", "boolean", "string"]}, _object({"b64": _TEXT})]}),
        parameters=_object({"binary_data_size": _COUNT}),
    ),
    "Result": _object(
        {
            "model_name": _TEXT,
            "parameters": _object(
                {
                    "job_id": _TEXT,
                    "state": _ref("JobState"),
                    "start": _COUNT,
                    "stop": _COUNT,
                    "rows_total": _COUNT,
                }
            ),
            "outputs": _list(_ref("Output")),
        },
        id=_TEXT,
        model_version=_TEXT,
        responses=_list(
            _object({"row": _COUNT, "attempt": _COUNT, "parameters": _FREE, "outputs": _list(_ref("Output"))})
        ),
        row_errors=_list(_object({"row": _COUNT, "error": _TEXT})),
        missing_rows=_list(_list(_COUNT) | {"minItems": 2, "maxItems": 2}),
    ),
    "TensorMetadata": _object(_TENSOR | {"shape": _list({"type": "integer", "minimum": -1})}),
    "ModelMetadata": _object(
        {"name": _TEXT, "versions": _list(_TEXT), "platform": _TEXT}
        | {side: _list(_ref("TensorMetadata")) for side in ("inputs", "outputs")}
    ),
}
_PARAMETERS = [
    _parameter("path", "model", _NAME | {"examples": ["double"]}, "The model's name in Triton."),
    _parameter("path", "version", _TEXT | {"pattern": "^[0-9]{1,18}$"}, "A version of the model."),
    _parameter("path", "id", _NAME, "The job's id."),
    _parameter("header", "Prefer", _TEXT, "`wait=N` waits up to N seconds for the job to end."),
    _parameter("header", "Idempotency-Key", _NAME, "A repeat with this key gives the first job."),
    _parameter("header", JSON_LENGTH, _COUNT | {"minimum": 1}, "The JSON's bytes, if binary tensors follow."),
    _parameter("header", "Last-Event-ID", _TEXT, "The id of the last event received."),
    _parameter("query", "start", _COUNT | {"maximum": LAST_ROW}, "The first row."),
    _parameter("query", "stop", _COUNT | {"maximum": LAST_ROW}, "The row after the last."),
    _parameter("query", "partial", _FLAG, "Gives the rows that are done, whatever the job's state."),
    _parameter("query", "int64", {"enum": ["number", "string"]}, "How JSON holds INT64 and UINT64 outputs."),
    _parameter("query", "state", {"enum": [str(state) for state in JobState]}, "Only jobs in this state."),
    _parameter("query", "model", _NAME, "Only jobs of this model."),
    _parameter(
        "query", "limit", _COUNT | {"minimum": 1, "maximum": LARGEST_PAGE, "default": PAGE}, "Jobs a page."
    ),
    _parameter("query", "after", _NAME, "The `next` of the page before."),
]
_ERRORS = {
    400: "The request is malformed, or does not fit the model.",
    401: "The API key is missing or unknown.",
    404: "No such job, model or version.",
    409: "The job is unfinished or did not succeed. `code` says which.",
    413: "The request is over a size limit.",
    415: "The Content-Encoding is neither gzip nor deflate.",
    422: "The idempotency key belongs to another request, or the model failed on this one.",
    429: "The queue is full.",
    503: "Something that the gateway needs is away, or `infer` ran out of time.",
}
_STATUS = {200: _answer("The job's status.", _ref("JobStatus"))}
_RESULT = {
    200: _answer(
        "The result, as JSON alone or with binary tensors.", _ref("Result"), JSON_LENGTH, binary=True
    )
}
_ACCEPTED = {202: _answer("The job is stored.", _ref("JobStatus"), "Location")}
_EVENTS: dict[int, Json] = {
    200: {
        "description": "`progress`, `response`, `end` and `error` events.",
        "content": {"text/event-stream": {}},
    },
    204: {"description": "Last-Event-ID names the job's end."},
}
_JOBS = _object({"jobs": _list(_ref("JobStatus")), "next": {"type": ["string", "null"]}})
_SERVER = _object({"name": _TEXT, "version": _TEXT, "extensions": _list(_TEXT)})
_READY = {200: _answer("It is ready.", _object({"ready": _FLAG}, name=_TEXT))}
_OF_BODY, _OF_ID = (400, 404, 409, 413, 415, 422, 429, 503), (404, 409, 503)
_OPERATIONS: dict[str, tuple[str, tuple[str, ...], dict[int, Json], tuple[int, ...]]] = {
    "submit": ("Submit a job", ("Idempotency-Key", "Prefer", JSON_LENGTH), _ACCEPTED, _OF_BODY),
    "infer": (
        "Run a job and wait for its result",
        ("Idempotency-Key", JSON_LENGTH, "int64"),
        _RESULT,
        _OF_BODY,
    ),
    "status": ("Get a job's status", ("Prefer",), _STATUS, _OF_ID),
    "result": (
        "Get a job's result",
        ("Prefer", "start", "stop", "partial", "int64"),
        _RESULT,
        (400, *_OF_ID),
    ),
    "events": ("Follow a job as server-sent events", ("Last-Event-ID", "int64"), _EVENTS, (400, *_OF_ID)),
    "cancel": ("Cancel a job, unless it has ended", (), _STATUS, _OF_ID),
    "retry": ("Resume a job that ended without succeeding", (), _STATUS, (429, *_OF_ID)),
    "delete": ("Remove a job and its result", (), {204: {"description": "It is gone."}}, _OF_ID),
    "jobs": (
        "List jobs, newest first",
        ("state", "model", "limit", "after"),
        {200: _answer("A page.", _JOBS)},
        (400, 503),
    ),
    "metadata": (
        "Get a model's tensors",
        (),
        {200: _answer("As Triton's.", _ref("ModelMetadata"))},
        (404, 503),
    ),
    "config": ("Get a model's configuration", (), {200: _answer("As Triton's.", _FREE)}, (404, 503)),
    "model_ready": ("See whether a model can run now", (), _READY, (404, 503)),
    "server": ("Get the gateway's name and version", (), {200: _answer("About the gateway.", _SERVER)}, ()),
    "live": ("See whether the gateway runs", (), {200: _answer("It runs.", _object({"live": _FLAG}))}, ()),
    "ready": ("See whether Redis, a worker and a Triton are up", (), _READY, (503,)),
}
"""For each route: a summary, its query and header parameters, its answers, and its errors."""
_EXAMPLE = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}]}


@functools.cache
def document(*, keys: bool) -> Json:
    paths: dict[str, Json] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, keys and route.needs_key)
    schemes = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}} if keys else {}
    return {
        "openapi": "3.1.0",
        "info": {"title": "tritonq", "version": VERSION, "summary": "A durable job queue for NVIDIA Triton."},
        "paths": paths,
        "components": {"schemas": _SCHEMAS | _typed_schemas()} | schemes,
    }


def _operation(route: Route, needs_key: bool) -> Json:
    summary, names, answers, errors = _OPERATIONS[route.name.removesuffix("_of_version")]
    in_path = re.findall(r"{(\w+)}", route.path)
    for status in (*errors, 401) if needs_key else errors:
        headers = ["Retry-After"] if status in (429, 503) else []
        answers = answers | {status: _answer(_ERRORS[status], _ref("Error"), *headers)}
    operation: Json = {
        "operationId": route.name,
        "summary": summary,
        "parameters": [
            each for each in _PARAMETERS if each["name"] in (in_path if each["required"] else names)
        ],
        "responses": {str(status): answers[status] for status in sorted(answers)},
    }
    if JSON_LENGTH in names:
        as_json = {"schema": _ref("InferenceRequest"), "example": _EXAMPLE}
        operation["requestBody"] = {
            "required": True,
            "content": {"application/json": as_json, BINARY: _BYTES},
        }
    return operation | ({"security": [{"key": []}]} if needs_key else {})


def _typed_schemas() -> Json:
    schemas: Json = {}
    for kind in (InferenceRequest, JobStatus):
        schema = TypeAdapter(kind).json_schema(ref_template=_ref("{model}")["$ref"])
        schemas |= schema.pop("$defs") | {kind.__name__: schema}
    schemas["InferenceRequest"]["properties"]["options"] = {"anyOf": [_ref("Options"), {"type": "null"}]}
    return schemas
