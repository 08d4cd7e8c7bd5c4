"""A task's tensors go when it ends. The collector counts objects, not bytes, so it would come too late."""

import contextlib
import gc

import pytest

from tests.by_hand import next_message
from tests.models import RAISES, REJECTS
from tests.rows import numbered
from tests.waiting import eventually
from tritonq_workers.execution.runtime import Runtime
from tritonq_workers.execution.task import JobsFailed, run_task
from tritonq_workers.planning.chunks import ClaimedJob
from tritonq_workers.settings import WorkerSettings


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        ("double", numbered(1)),
        ("double", numbered(200)),
        ("double", {"Z": numbered(1)}),
        ("double", numbered(1, at_0=REJECTS)),
        ("double", numbered(200, at_0=RAISES)),
        ("whole", numbered(200)),
        ("running_sum", [1, 2]),
        ("running_sum", [1, -999]),
        ("counter", [2]),
        ("counter", [-1]),
    ],
)
def test_no_cycle_keeps_a_tasks_jobs(site, model, inputs):
    assert_freed_without_the_collector(site, model, inputs)


def test_nor_does_a_commit_whose_script_is_new_to_redis(site):
    site.own_redis()
    assert_freed_without_the_collector(site, "double", numbered(200, width=1000))


def assert_freed_without_the_collector(site, model, inputs):
    settings = WorkerSettings.load(
        redis_url=site.redis_url, triton_url=site.triton_url, namespace=site.namespace
    )
    runtime = Runtime(settings, lambda: False)
    job = site.client().submit(model, inputs)
    gc.disable()
    site.callback(gc.enable)
    with contextlib.suppress(JobsFailed):
        assert "skipped" not in run_task(runtime, *next_message(site), model)
    eventually(
        lambda: (
            not [each for each in gc.get_objects() if type(each) is ClaimedJob and each.record.id == job.id]
        ),
        timeout=5,
    )
