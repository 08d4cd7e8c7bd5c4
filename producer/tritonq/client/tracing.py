"""Carries the caller's OpenTelemetry trace into a job, where the application uses OpenTelemetry."""

from __future__ import annotations

import sys


def current_trace() -> dict[str, str] | None:
    """The W3C headers of the current span. Baggage stays behind, since it may hold secrets."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    return headers or None
