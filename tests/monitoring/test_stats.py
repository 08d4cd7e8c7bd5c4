"""`client.stats()` and `tritonq stats`, against the jobs that were submitted."""

import asyncio
import json
import math
import os
import pty
import signal
import subprocess
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.acceptance.processes import TRITONQ
from tests.models import REJECTS, add_model, puppet
from tests.site import Site
from tests.waiting import eventually
from tritonq.client.stats import Counts, percentile

MARKUP = "[bold]m"


def ones(rows):
    return np.ones((rows, 2), "float32")


def command(site, *options, **settings):
    arguments = [*TRITONQ, "stats", *options]
    return subprocess.run(arguments, env=site.environ(**settings), capture_output=True, text=True)


@pytest.fixture(scope="module")
def used(tmp_path_factory, redis_server):
    """A site that has run a known set of jobs on two workers."""
    folder = tmp_path_factory.mktemp("stats")
    with Site(folder, redis_server.url, None) as site:
        add_model(site.repository, MARKUP, puppet(4))
        site.triton = site.own_triton("double", "puppet")
        site.running_workers = site.workers(2, backoff_base=0.01)
        client = site.client()
        client.infer("double", ones(640 + 32), batch_size=32)
        client.infer(MARKUP, ones(1), parameters={"sleep": 0.2})
        client.infer("puppet", ones(1), parameters={"journal": str(folder / "journal"), "fail_first": 2})
        client.infer("puppet", [[1.0], [REJECTS]], on_row_error="skip")
        client.submit("puppet", [[REJECTS]]).wait()
        client.submit("puppet", ones(1), parameters={"sleep": 60}, deadline=0.05).wait()
        client.submit("puppet", ones(1), parameters={"sleep": 60}).cancel()
        for typo in ("duble", "dubble"):
            client.submit(typo, ones(1)).wait()
        yield site


def test_the_counts_are_those_of_the_jobs(used):
    stats = used.client().stats()
    assert list(stats.models) == ["(unknown)", MARKUP, "double", "puppet"]
    nothing = dict.fromkeys(Counts.__dataclass_fields__, 0)
    assert stats.models["double"].total == Counts(**nothing | {"rows": 672, "succeeded": 1})
    assert stats.models["(unknown)"].total == Counts(**nothing | {"failed": 2})
    total = stats.models["puppet"].total
    assert (total.rows, total.rows_failed) == (3, 1)
    assert (total.succeeded, total.failed, total.timed_out, total.canceled) == (2, 1, 1, 1)
    assert total.retries >= 2
    for model in stats.models.values():
        assert (model.backlog_jobs, model.backlog_rows, model.oldest_wait, model.detail) == (0, 0, 0, None)
    assert stats.workers == 2
    replica = stats.replicas[used.triton.url]
    assert (replica.up, replica.problem, replica.models["double"]) == (True, None, ["1"])


def test_rates_and_percentiles_cover_the_last_minute(used):
    client, raw = used.client(), used.raw()
    long_ago = int(raw.time()[0]) // 5 - 14
    raw.hset(used.key(f"window:{long_ago}:double"), mapping={"rows": 10**6, "run:40": 1000})
    stats = client.stats()
    double, slow = stats.models["double"], stats.models[MARKUP]
    assert 60 <= stats.window < 65
    assert double.recent == double.total
    assert (double.rows_per_second, double.jobs_per_second) == (672 / stats.window, 1 / stats.window)
    assert double.chunk_fill == pytest.approx(0.5, abs=0.1)
    (job,) = client.jobs(model=MARKUP)
    run, wait = job.finished_at - job.started_at, job.started_at - job.created_at
    assert slow.run_p50 <= slow.run_p95 == pytest.approx(run.total_seconds(), rel=0.42)
    assert slow.wait_p50 <= slow.wait_p95 == pytest.approx(wait.total_seconds(), rel=0.42, abs=0.002)
    assert stats.models["(unknown)"].chunk_fill is None


def test_the_async_client_has_the_same_metrics(used):
    async def read():
        async with used.async_client() as client:
            return await client.stats()

    assert asyncio.run(read()).models["double"].total.rows == 672


def test_the_command_prints_names_as_they_are(used):
    lines = command(used).stdout.splitlines()
    rows = [line.split() for line in lines if line.startswith("double")]
    assert 672 / 65 <= float(rows[0][1]) <= 672 / 60
    assert sum(line.startswith(MARKUP) for line in lines) == 2
    assert lines[-2:] == ["Workers: 2", f"Triton {used.triton.url}: up, models ready: 3"]


def test_a_watch_prints_a_json_line_a_reading_until_ctrl_c(used):
    arguments = [*TRITONQ, "stats", "--watch", "--json"]
    with subprocess.Popen(arguments, env=used.environ(), stdout=subprocess.PIPE) as watch:
        try:
            first, second = (json.loads(watch.stdout.readline()) for _ in range(2))
        finally:
            watch.send_signal(signal.SIGINT)
    assert watch.returncode == 0
    assert first["at"] < second["at"]
    assert second["models"]["double"]["total"]["rows"] == 672


def test_a_watch_in_a_terminal_shows_the_table(used):
    ours, theirs = pty.openpty()
    used.callback(os.close, ours)
    env = used.environ() | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    with subprocess.Popen([*TRITONQ, "stats", "--watch"], env=env, stdout=theirs) as watch:
        os.close(theirs)
        shown = b""
        try:
            while b"models ready" not in shown:
                shown += os.read(ours, 4096)
        finally:
            watch.send_signal(signal.SIGINT)
    assert watch.returncode == 0
    assert all(title in shown.decode() for title in ("Oldest wait", "Failures", MARKUP))


def test_a_started_job_that_waits_for_triton_counts_as_waiting(used):
    """It breaks the module's site, so it comes after the others that use it."""
    client = used.client()
    used.triton.kill()
    job = client.submit("double", ones(500))
    eventually(lambda: job.status().state == "running" and job.status().detail)
    eventually(lambda: client.stats().models["double"].oldest_wait > 1)
    eventually(lambda: not client.stats().replicas[used.triton.url].up)
    stats = client.stats()
    assert used.triton.url in stats.models["double"].detail
    assert stats.replicas[used.triton.url].problem

    for worker in used.running_workers:
        worker.stop()
    stats = client.stats()
    double = stats.models["double"]
    assert (stats.workers, double.backlog_jobs, double.backlog_rows) == (0, 1, 500)
    assert double.oldest_wait == pytest.approx((stats.at - job.status().created_at).total_seconds(), abs=1)
    assert "no worker" in double.detail


def test_the_backlog_is_right_before_any_worker_has_run(site):
    client = site.client()
    assert client.stats().models == {}
    first = client.submit("double", ones(7))
    client.submit_many("rows:a:b", [ones(1)] * 3)
    client.submit("double", ones(100), deadline=0.01)

    # Nothing reads the overdue job, and there is no worker to sweep it.
    eventually(lambda: client.stats().models["(unknown)"].total.timed_out == 1)
    stats = client.stats()
    (model,) = stats.models.values()
    assert (model.queue, model.backlog_jobs, model.backlog_rows) == ("default", 4, 10)
    assert model.oldest_wait == pytest.approx((stats.at - first.status().created_at).total_seconds())
    assert (model.wait_p50, model.run_p95, stats.workers, stats.replicas) == (None, None, 0, {})
    first.cancel()
    assert client.stats().models["(unknown)"].backlog_rows == 3


@given(st.lists(st.integers(2, 10**8), min_size=1), st.sampled_from([0.5, 0.95]))
def test_a_percentile_is_within_a_bucket_of_the_true_one(durations_ms, share):
    buckets = Counter(sorted(math.ceil(2 * math.log2(each)) for each in durations_ms))
    true = sorted(durations_ms)[math.ceil(share * len(durations_ms)) - 1] / 1000
    assert true / 1.42 <= percentile(buckets, share) <= true * 1.42
