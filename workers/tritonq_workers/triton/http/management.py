"""Triton's management methods as HTTP requests, and their answers as the messages that gRPC gives."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from google.protobuf import json_format
from tritonclient.grpc import service_pb2

from tritonq_workers.triton.failures import TritonError, classify
from tritonq_workers.triton.http.errors import failure_of, not_tritons
from tritonq_workers.triton.http.messages import Request, Response, model_path

_HEALTH = {"ServerLive": "live", "ServerReady": "ready"}
_PLAIN_GETS = {
    "ServerLive": "/v2/health/live",
    "ServerReady": "/v2/health/ready",
    "ServerMetadata": "/v2",
    "SystemSharedMemoryStatus": "/v2/systemsharedmemory/status",
    "CudaSharedMemoryStatus": "/v2/cudasharedmemory/status",
}
_LOG_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}
_NO_MODEL = "tritonq-health-check"


def encode_request(method: str, fields: Mapping[str, Any]) -> Request:
    """`fields` are those of the method's protobuf request."""
    model, version = fields.get("name") or fields.get("model_name", ""), fields.get("version", "")
    match method:
        case _ if method in _PLAIN_GETS:
            return Request("GET", _PLAIN_GETS[method])
        case "ModelMetadata":
            return Request("GET", model_path(model, version))
        case "ModelConfig":
            return Request("GET", model_path(model, version) + "/config")
        case "ModelStatistics":
            return Request("GET", (model_path(model, version) if model else "/v2/models") + "/stats")
        case "ModelInfer":  # Only the health check asks this, and it wants Triton's refusal.
            return _post(model_path(_NO_MODEL) + "/infer", {})
        case "RepositoryIndex":
            return _post("/v2/repository/index", {})
        case "RepositoryModelLoad" | "RepositoryModelUnload":
            action = method.removeprefix("RepositoryModel").lower()
            path = model_path(model, under="/v2/repository/models")
            return _post(f"{path}/{action}", {"parameters": _values(fields.get("parameters", {}))})
        case "LogSettings":
            return _settings("/v2/logging", _values(fields.get("settings", {})))
        case "TraceSetting":
            lists = _values(fields.get("settings", {}))
            changes = {name: _trace_value(name, values) for name, values in lists.items()}
            return _settings((model_path(model) if model else "/v2") + "/trace/setting", changes)
    raise TritonError(classify("UNIMPLEMENTED", f"{method} is not available over HTTP"))


def decode_response(method: str, response: Response) -> Any:
    """Returns the method's protobuf response, or raises `TritonError`."""
    message = getattr(service_pb2, f"{method}Response")()
    if method in _HEALTH and response.status in (200, 400) and not response.body:
        setattr(message, _HEALTH[method], response.status == 200)
        return message
    if response.status != 200:
        raise TritonError(failure_of(response))
    try:
        answer = msgspec.json.decode(response.body or b"{}")
        if method in _HEALTH:  # A gateway may answer in Triton's place, with JSON of its own.
            answer = {_HEALTH[method]: True}
        fields = _FIELDS[method](answer) if method in _FIELDS else answer
        return json_format.ParseDict(fields, message, ignore_unknown_fields=True)
    except (msgspec.DecodeError, json_format.ParseError, ValueError, TypeError, KeyError, AttributeError):
        raise TritonError(not_tritons(response)) from None


def _post(path: str, body: Mapping[str, Any]) -> Request:
    return Request("POST", path, msgspec.json.encode(body), (("content-type", "application/json"),))


def _settings(path: str, changes: Mapping[str, Any]) -> Request:
    return _post(path, changes) if changes else Request("GET", path)


def _values(wrapped: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Takes each value out of the protobuf message that holds it, such as `{"bool_param": True}`."""
    return {name: value for name, holder in wrapped.items() for value in holder.values()}


def _trace_value(name: str, values: list[str]) -> list[str] | str | None:
    """Only the level is a list over HTTP, and null clears a setting."""
    return (values if name == "trace_level" else ",".join(values)) or None


def _regions(regions: list[dict[str, Any]]) -> dict[str, Any]:
    return {"regions": {region["name"]: region for region in regions}}


def _log_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {"settings": {name: {_LOG_FIELDS[type(value)]: value} for name, value in settings.items()}}


def _trace_settings(settings: dict[str, Any]) -> dict[str, Any]:
    lists = {name: value if isinstance(value, list) else [value] for name, value in settings.items()}
    return {"settings": {name: {"value": values} for name, values in lists.items()}}


_FIELDS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "ModelConfig": lambda config: {"config": config},
    "RepositoryIndex": lambda models: {"models": models},
    "SystemSharedMemoryStatus": _regions,
    "CudaSharedMemoryStatus": _regions,
    "LogSettings": _log_settings,
    "TraceSetting": _trace_settings,
}
"""For each answer whose JSON is laid out unlike its message, the function that gives the message's fields."""
