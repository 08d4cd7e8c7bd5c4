"""Bad rows cost few calls, and do not hold up the model's other jobs."""

import numpy as np
import pytest

from tests.fragile import REFUSED, Fragile
from tests.models import add_model, decoupled
from tests.rows import assert_doubled, numbered
from tests.waiting import eventually


@pytest.mark.parametrize("batching", ["", "dynamic_batching {}"])
def test_a_job_with_many_bad_rows_takes_few_calls_and_other_jobs_go_on(site, batching):
    model = Fragile(site, more=batching)
    site.worker(backoff_base=0.01)
    client, x = site.client(), numbered(4000)
    bad = np.flatnonzero(np.random.default_rng(1).random(len(x)) < 0.3)
    x[bad] = REFUSED
    job = client.submit("fragile", x, on_row_error="skip")
    eventually(lambda: job.status().rows_failed)
    assert_doubled(client.infer("fragile", numbered(1), timeout=30), numbered(1))
    assert not job.status().state.final
    result = job.result(90)
    assert list(result.errors) == bad.tolist()
    np.testing.assert_array_equal(result["Y"][result.valid], 2 * x[result.valid])
    assert len(model.journal.calls()) < 14 * len(x) / 8  # With no bad rows, a call has 8.


@pytest.mark.parametrize("batching", ["", "dynamic_batching {}"])
def test_a_refused_prompt_does_not_wait_for_a_running_one(site, tmp_path, batching):
    source, config = decoupled(1)
    add_model(site.repository, "llm", (source, config + batching))
    site.own_triton()
    site.worker(backoff_base=0.01)
    client, hold = site.client(), tmp_path / "hold"
    client.infer("llm", [1], timeout=30)
    hold.touch()
    running = client.submit("llm", [3], parameters={"hold_while": str(hold)})
    next(running.stream(timeout=30))

    assert "row 0: the stream broke off" in client.submit("llm", [-1]).wait(20).error.message
    assert list(client.infer("llm", [1, -1, 2], on_row_error="skip", timeout=20).errors) == [1]
    hold.unlink()
    assert len(running.result(30).responses[0]) == 3
