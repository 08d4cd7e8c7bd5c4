"""A fast model gets several batches of a large job at a time. That changes no request and no result."""

import numpy as np
import pytest

from tests.models import REJECTS, WIDENS, puppet
from tests.rows import assert_doubled, numbered
from tests.site import triton_with
from tests.waiting import eventually
from tritonq import JobFailed

BATCH, WIDTH, ROWS = 8, 1024, 1003


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with triton_with(tmp_path_factory.mktemp("triton"), {"fixed": puppet(BATCH, dims=[WIDTH])}) as server:
        yield server


@pytest.fixture(params=["shared memory", "plain", "http"])
def infer(request, site, triton):
    """Runs a job on a new worker that has measured the model."""
    site.triton_url = triton.http_url if request.param == "http" else triton.url
    worker = site.worker(
        max_in_flight=65, backoff_base=0.01, triton_shared_memory=request.param == "shared memory"
    )
    client = site.client()

    def infer(x, **options):
        return client.infer("fixed", x, timeout=60, **options)

    def sends_bursts():
        assert_doubled(infer(wide()), wide())
        return "'bursts'" in worker.log.read_text()

    eventually(sends_bursts)
    return infer


def wide(**special):
    return numbered(ROWS, 0, WIDTH, **special)


def test_triton_gets_the_same_batches(infer, journal):
    assert_doubled(infer(wide(), parameters=journal.parameters()), wide())
    expected = [list(range(start, min(start + BATCH, ROWS))) for start in range(0, ROWS, BATCH)]
    assert sorted(call["rows"] for call in journal.calls()) == expected
    classes = infer(wide(), class_count={"Y": 1})["Y"]
    assert [float(text.split(b":")[0]) for (text,) in classes] == list(range(0, 2 * ROWS, 2))


def test_only_the_bad_row_of_a_burst_is_skipped(infer):
    x = wide(at_700=REJECTS)
    result = infer(x, on_row_error="skip")
    assert list(result.errors) == [700]
    np.testing.assert_array_equal(result["Y"][result.valid], np.delete(2 * x, 700, axis=0))


def test_a_batch_whose_output_is_not_as_declared_keeps_its_own_shape(infer):
    x = wide(at_700=WIDENS)
    for number, row in enumerate(infer(x)["Y"]):
        np.testing.assert_array_equal(row, 2 * np.tile(x[number], 2 if 696 <= number < 704 else 1))


def test_answers_with_a_row_too_few_fail_the_job(infer):
    with pytest.raises(JobFailed, match="rows cannot be matched"):
        infer(wide()[:1000], parameters={"drop_row": True})


def test_batches_of_one_row_may_still_have_answers_of_any_length(infer):
    result = infer(wide(), batch_size=1, parameters={"drop_row": True})
    assert result["Y"].shape == (ROWS, 0, WIDTH)
