"""Continues the callers' OpenTelemetry traces, where OpenTelemetry is installed."""

import contextlib
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from tritonq_workers.planning.chunks import ClaimedJob
from tritonq_workers.planning.spec import ModelSpec

_INSTALLED = bool(find_spec("opentelemetry") and find_spec("opentelemetry.trace"))


@contextlib.contextmanager
def task_span(spec: ModelSpec, jobs: Sequence[ClaimedJob]) -> Iterator[dict[str, str]]:
    """Yields the headers for Triton. One job's task is a child of its trace; a shared task links to each."""
    carriers = [job.record.trace for job in jobs if job.record.trace]
    if not (carriers and _INSTALLED):
        yield {}
        return
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator = TraceContextTextMapPropagator()
    callers = [propagator.extract(carrier) for carrier in carriers]
    shared = len(jobs) > 1
    with trace.get_tracer("tritonq").start_as_current_span(
        f"process {spec.name}",
        context=None if shared else callers[0],
        kind=trace.SpanKind.CONSUMER,
        links=[trace.Link(trace.get_current_span(caller).get_span_context()) for caller in callers if shared],
        attributes={"tritonq.model_version": spec.version, "tritonq.jobs": [job.record.id for job in jobs]},
    ):
        headers: dict[str, str] = {}
        propagator.inject(headers)
        yield headers
