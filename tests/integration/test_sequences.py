"""Stateful models. The shared Triton has decoupled ones too, so only a test's own gets streams."""

import signal
import time
import uuid
from collections import Counter
from itertools import groupby

import numpy as np
import pytest

from tests.models import add_model, sequence
from tests.site import Site
from tests.waiting import eventually
from tritonq import JobFailed

REFUSED_STEP = -999


def steps(result):
    return result["Y"].ravel().tolist()


def sums(values, labels):
    totals, running = Counter(), []
    for value, label in zip(values, labels, strict=True):
        totals[label] += value
        running.append(totals[label])
    return running


@pytest.fixture(scope="module", params=["streams", "unary calls"])
def client(request, shared, tmp_path_factory):
    if request.param == "unary calls":
        yield shared.client()
        return
    with Site(tmp_path_factory.mktemp("streams"), shared.redis_url, None) as site:
        site.own_triton("plus_one", "running_sum", "adds_id", "named_sum")
        site.worker(backoff_base=0.01)
        yield site.client()


@pytest.mark.parametrize("keep", [False, True])
def test_the_reference_case(client, keep):
    v = [11, 7, 5, 3, 2, 0, 1]
    negated = [-each for each in v]
    sequences = {1000: [0, *v], 1001: [100, *negated], str(uuid.uuid4()): [20, *negated]}
    interleaved = [values[step] for step in range(8) for values in sequences.values()]
    result = client.infer(
        "plus_one", interleaved, sequence_ids=[*sequences] * 8, keep_sequence_ids=keep, timeout=30
    )
    assert [steps(result)[n::3] for n in range(3)] == [[1, *v], [101, *negated], [21, *negated]]


@pytest.mark.parametrize(("model", "id_type"), [("running_sum", int), ("named_sum", str)])
def test_each_job_is_a_sequence_with_a_fresh_id_of_the_models_type(client, journal, model, id_type):
    jobs = client.submit_many(model, [[1, 2, 3]] * 6, parameters=journal.parameters())
    assert [steps(result) for result in client.results(jobs, 60)] == [[1, 3, 6]] * 6
    ids = {call["id"] for call in journal.calls()}
    assert len(ids) >= 6
    assert {type(each) for each in ids} == {id_type}


def test_many_interleaved_sequences_run_concurrently_on_few_slots(client, journal):
    chance = np.random.default_rng(0)
    values, labels = chance.integers(0, 9, 2500).tolist(), chance.integers(0, 60, 2500).tolist()
    job = client.submit("running_sum", values, sequence_ids=labels, parameters=journal.parameters())
    assert steps(job.result(90)) == sums(values, labels)
    assert [y for part in job.stream() for (y,) in part.outputs["Y"]] == sums(values, labels)
    assert len(journal.calls()) == 2500
    assert len(list(groupby(call["id"] for call in journal.calls()))) > 60


def test_kept_labels_reach_the_model_and_equal_ones_take_turns(client, journal):
    options = {"sequence_ids": [7, 900, 7, 900], "keep_sequence_ids": True}
    jobs = client.submit_many(
        "adds_id", [[1, 2, 3, 4]] * 4, parameters=journal.parameters(sleep=0.02), **options
    )
    assert [steps(result) for result in client.results(jobs, 60)] == [[1, 2, 10, 904]] * 4
    assert [(call["start"], call["end"]) for call in journal.calls() if call["id"] == 7] == [
        (1, 0),
        (0, 1),
    ] * 4
    with pytest.raises(JobFailed, match="expects UINT64 int ids"):
        client.infer("adds_id", [1], sequence_ids=["name"], keep_sequence_ids=True)


@pytest.mark.parametrize("harm", ["worker killed", "Triton restarted", "idled out"])
def test_an_unfinished_sequence_replays_from_its_first_step(site, journal, harm):
    model = "named_sum" if harm == "idled out" else "running_sum"
    triton = site.own_triton(model) if harm == "Triton restarted" else None
    worker = site.worker(lease_seconds=1 if harm == "worker killed" else 60)
    job = site.client().submit(model, list(range(60)), parameters=journal.parameters(sleep=0.02))
    eventually(lambda: len(journal.calls()) > 3)
    if triton:
        triton.kill()
        triton.start()
    elif harm == "worker killed":
        worker.kill()
        site.worker()
    else:
        worker.signal(signal.SIGSTOP)
        eventually(lambda: time.time() - journal.path.stat().st_mtime > 1)
        worker.signal(signal.SIGCONT)
    assert steps(job.result(60)) == np.cumsum(range(60)).tolist()
    assert len({call["id"] for call in journal.calls() if call["start"]}) >= 2


def test_a_bad_step_is_named_and_costs_only_its_sequence(client):
    values, labels = [1, 1, 1, REFUSED_STEP, 1, 1], list("ababab")
    with pytest.raises(JobFailed, match="row 3: a step is out of range"):
        client.infer("running_sum", values, sequence_ids=labels, timeout=30)
    result = client.infer("running_sum", values, sequence_ids=labels, on_row_error="skip", timeout=30)
    assert steps(result) == [1, 0, 2, 0, 3, 0]
    assert list(result.errors) == [1, 3, 5]
    assert result.errors[1].startswith("its sequence failed at row 3")


@pytest.mark.parametrize(("beside", "code"), [((), "model_error"), (("counter",), "invalid_input")])
def test_cancellation_and_errors_free_the_slot(site, journal, beside, code):
    """The code tells the way taken: an error in a stream has no status, and one of a unary call has."""
    add_model(site.repository, "one_slot", sequence("sum", "UINT64", slots=1, idle=3600))
    site.own_triton(*beside)
    site.worker(backoff_base=0.01)
    client = site.client()
    endless = client.submit("one_slot", [1] * 100_000, parameters=journal.parameters(sleep=0.01))
    eventually(journal.calls)
    endless.cancel()
    assert client.submit("one_slot", [1, REFUSED_STEP, *[1] * 50]).wait(30).error.code == code
    assert steps(client.infer("one_slot", [1, 2], timeout=30)) == [1, 3]
