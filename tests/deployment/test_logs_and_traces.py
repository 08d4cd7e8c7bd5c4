"""What a worker logs, and how a caller's trace goes on through it."""

import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider

from tests.deployment.mirror import FORWARD_HEADERS, mirror, seen
from tests.models import REJECTS, add_model
from tests.site import Site
from tests.waiting import eventually
from tritonq import JobFailed
from tritonq_workers.devstack.services import Worker
from tritonq_workers.logs import _Formatter, log_context

tracer = TracerProvider().get_tracer(__name__)


@pytest.fixture(scope="module")
def traced(tmp_path_factory, redis_server):
    """Its worker exports spans and logs JSON. Three jobs came before it, so they share a task."""
    with Site(tmp_path_factory.mktemp("traced"), redis_server.url, "") as site:
        add_model(site.repository, "mirror", mirror())
        site.own_triton("double", args=[FORWARD_HEADERS])
        site.early = [traced_job(site.client()) for _ in range(2)]
        site.untraced = site.client().submit("mirror", [[0.0]])
        site.spans, site.entries = site.folder / "spans", site.folder / "entries"
        env = site.env(log_format="json") | {"PYTHONPATH": str(Path(__file__).parent / "instrumented")}
        args = ["--loglevel=DEBUG", f"--logfile={site.entries}"]
        worker = Worker(env | {"SPANS": str(site.spans)}, site.folder, args=args)
        site.callback(worker.kill)
        worker.launch()
        site.untraced.result(timeout=60)
        yield site


def traced_job(client):
    with tracer.start_as_current_span("request") as span:
        return client.submit("mirror", [[0.0]]), span.get_span_context()


def lines_of(file):
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]]


def span_of(site, job):
    return eventually(lambda: [s for s in lines_of(site.spans) if job.id in s["attributes"]["tritonq.jobs"]])[
        0
    ]


def ids(traceparent):
    return dict(
        zip(("trace_id", "span_id"), (f"0x{each}" for each in traceparent.split("-")[1:3]), strict=True)
    )


def test_the_callers_trace_goes_through_the_worker_into_triton(traced):
    token = context.attach(baggage.set_baggage("user", "ada"))
    job, caller = traced_job(traced.client())
    context.detach(token)

    headers, span = seen(job), span_of(traced, job)
    assert int(span["context"]["trace_id"], 16) == caller.trace_id
    assert int(span["parent_id"], 16) == caller.span_id
    assert ids(headers["traceparent"]).items() <= span["context"].items()
    assert "baggage" not in headers


def test_a_shared_task_links_to_its_jobs(traced):
    span = span_of(traced, traced.untraced)
    assert span["parent_id"] is None
    linked = {int(link["context"]["span_id"], 16) for link in span["links"]}
    assert linked == {caller.span_id for _, caller in traced.early}
    assert ids(seen(traced.untraced)["traceparent"]).items() <= span["context"].items()


def test_a_job_with_no_trace_sends_none(traced):
    assert "traceparent" not in seen(traced.client().submit("mirror", [[0.0]]))


def test_a_worker_that_exports_nothing_still_passes_the_trace_on(traced, site):
    site.triton_url = traced.triton_url
    site.worker()
    job, caller = traced_job(site.client())
    assert int(ids(seen(job)["traceparent"])["trace_id"], 16) == caller.trace_id


def test_json_entries_name_the_job_and_hold_none_of_its_data(traced):
    client = traced.client()
    private = {"parameters": {"key": "hunter2"}, "metadata": {"user": "hunter3"}}
    jobs = [
        client.submit("double", np.float32([[31337.5]]), **private),
        client.submit("double", np.float32([[REJECTS, 31337.5]]), **private),
        client.submit("double", [["hunter4"]], **private),
    ]
    for job in jobs:
        job.wait(timeout=60)
        (entry, *_) = eventually(
            lambda job=job: [e for e in lines_of(traced.entries) if job.id in e.get("jobs", ())]
        )
        assert entry["model"] == "double"
        assert {"time", "level", "logger", "message", "task"} <= entry.keys()
    assert not re.search(r"hunter|31337\.5", traced.entries.read_text())


def test_text_lines_name_the_job(shared, client):
    job = client.submit("double", [[REJECTS]])
    with pytest.raises(JobFailed):
        job.result(timeout=60)
    line = rf'^\S+ WARNING failed with .* model="double" task="[-\w]+" jobs=\["{job.id}"\]$'
    eventually(
        lambda: any(re.search(line, log.read_text(), re.M) for log in shared.folder.glob("worker-*.log"))
    )


@pytest.mark.parametrize("as_json", [False, True])
def test_a_message_cannot_pose_as_an_entry_or_steer_a_terminal(as_json):
    record = logging.makeLogRecord(
        {"msg": "bad row\x1b[2J\r\n2026-01-01 INFO all is well", "levelname": "INFO"}
    )
    with log_context(model="m\x1b[1m"):
        first, *further = _Formatter(as_json).format(record).split("\n")
    assert first.isprintable()
    assert all(line.isprintable() and line.startswith("    ") for line in further)
    assert "all is well" in [first, *further][-1]
