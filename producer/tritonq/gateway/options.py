"""A job's options, gathered from a request's path, headers and JSON."""

from __future__ import annotations

from typing import Any

from tritonq.gateway.errors import invalid
from tritonq.gateway.schema import InferenceRequest

_SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")


def job_options(request: InferenceRequest, version: str | None, key: str | None) -> dict[str, Any]:
    """The client checks the values. Each may come by the protocol's own means or in `options`."""
    options = {name: value for name, value in (request.options or {}).items() if value is not None}
    if "on_done" in options:
        raise invalid("on_done runs a task of a Celery app, so it cannot be set over HTTP: use webhook")
    parameters = dict(request.parameters or {})
    for name in parameters.keys() & _SEQUENCE_PARAMETERS:
        raise invalid(
            f"parameter {name!r} is not supported, because a sequence cannot span jobs: post all its steps "
            "to /v2/models/{model}/jobs as the rows of one job, with a label a row in options.sequence_ids"
        )
    if not isinstance(parameters.pop("binary_data_output", False), bool):
        raise invalid("parameter 'binary_data_output' must be true or false")
    by_protocol = {
        "version": version,
        "idempotency_key": key,
        "outputs": [output.name for output in request.outputs or ()] or None,
        "priority": {0: None, 1: "high"}.get(_take_whole_number(parameters, "priority"), "normal"),
        "deadline": _take_whole_number(parameters, "timeout") / 1e6 or None,
        "parameters": parameters or None,
    }
    for name, value in by_protocol.items():
        if value is not None and str(options.setdefault(name, value)) != str(value):
            raise invalid(f"options.{name} contradicts the rest of the request: give it in one place")
    return options


def _take_whole_number(parameters: dict[str, Any], name: str) -> int:
    value = parameters.pop(name, 0)
    if type(value) is not int or not 0 <= value < 2**64:
        raise invalid(f"parameter {name!r} is Triton's own, and must be a whole number from 0 up")
    return value
