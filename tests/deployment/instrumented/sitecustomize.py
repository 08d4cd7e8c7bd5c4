"""Sets OpenTelemetry up as Python starts, as `opentelemetry-instrument` does. Spans go to $SPANS."""

import os
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

provider, file = TracerProvider(), Path(os.environ["SPANS"]).open("a")  # noqa: SIM115
exporter = ConsoleSpanExporter(out=file, formatter=lambda span: span.to_json(indent=None) + "\n")
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
