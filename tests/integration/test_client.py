import asyncio
import multiprocessing
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import celery
import numpy as np
import pytest

from tests.rows import assert_doubled, numbered
from tests.waiting import eventually
from tritonq import Client, InvalidInput, JobFailed, JobNotFound, StoreUnavailable, WaitTimeout
from tritonq_workers.devstack.ports import free_port


def test_a_job_from_submit_to_result(client):
    x, metadata = numbered(200), {"user": "<b>é\0", "n": 2**70, "none": None, "list": []}
    job = client.submit("double", {"X": x}, metadata=metadata)
    status, result = job.wait(30), job.result()

    assert_doubled(result, x)
    assert result["Y"].flags.writeable
    assert (result.model_version, result.errors, result.responses) == ("1", {}, None)
    assert (status.id, status.model, status.state, status.run) == (job.id, "double", "succeeded", 1)
    assert (status.rows_total, status.rows_done, status.rows_failed, status.error) == (200, 200, 0, None)
    assert status.created_at <= status.started_at <= status.finished_at
    assert status.metadata == metadata


def test_a_status_splits_the_time(client):
    status = client.submit("puppet", numbered(1), parameters={"sleep": 0.3}).wait(30)
    timing, total = status.timing, (status.finished_at - status.created_at).total_seconds()
    assert timing.triton >= 0.29
    assert timing.waiting + timing.triton + timing.other == pytest.approx(total, abs=0.002)


def test_another_process_fetches_a_job_by_its_id(shared, client):
    job = client.submit("double", [[21.0]])
    code = "import sys, tritonq; print(tritonq.Client().job(sys.argv[1]).result(30)['Y'].item())"
    printed = subprocess.check_output([sys.executable, "-c", code, job.id], env=shared.environ(), text=True)
    assert printed == "42.0\n"


@pytest.mark.parametrize("job_id", ["nothing", "", "a b:*\n", "\ud800"])
@pytest.mark.parametrize("method", ["status", "wait", "result", "cancel", "retry", "delete"])
def test_an_unknown_id_is_not_found(client, job_id, method):
    with pytest.raises(JobNotFound) as raised:
        getattr(client.job(job_id), method)()
    assert raised.value.job_id == job_id


def test_a_stream_gives_the_rows_in_order_and_resumes(client):
    x = numbered(4000, width=384)
    job = client.submit("double", x)
    parts = list(job.stream(timeout=30))
    assert len(parts) > 4
    assert [part.start for part in parts] == [0, *(part.stop for part in parts[:-1])]
    np.testing.assert_array_equal(np.concatenate([part.outputs["Y"] for part in parts]), 2 * x)
    assert [part.start for part in job.stream(after=parts[2].cursor)] == [part.start for part in parts[3:]]
    with pytest.raises(InvalidInput, match="cursor"):
        list(job.stream(after="1"))


def test_a_stream_and_the_progress_are_live(client):
    job = client.submit("puppet", numbered(8000), parameters={"sleep": 0.05})
    first = next(job.stream(timeout=30))
    status = job.cancel()
    assert first.start == 0
    assert first.stop <= status.rows_done < status.rows_total


def test_a_wait_that_runs_out_says_why_and_the_job_goes_on(site):
    job = site.client().submit("double", numbered(3))
    for wait in (job.wait, job.result, lambda timeout: list(job.stream(timeout=timeout))):
        with pytest.raises(WaitTimeout, match="no worker is consuming") as raised:
            wait(timeout=0.05)
    assert isinstance(raised.value, TimeoutError)
    site.worker()
    assert_doubled(job.result(30), numbered(3))


def test_jobs_are_listed_newest_first_by_state_and_model(site):
    client = site.client()
    ids = [job.id for model in ("a", "b") for job in client.submit_many(model, [[[1]]] * 600)][::-1]
    client.job(ids[5]).cancel()

    def listed(**filters):
        return [status.id for status in client.jobs(**filters)]

    assert listed(limit=2000) == ids
    assert listed(limit=3, after=ids[3]) == ids[4:7]
    assert listed(model="a", limit=2) == ids[600:602]
    assert listed(state="canceled") == [ids[5]]
    assert listed(state="queued", model="b", limit=6) == ids[:5] + ids[6:7]
    with pytest.raises(InvalidInput, match="state must be one of"):
        client.jobs(state="done")


def test_expired_and_deleted_jobs_leave_no_key(site):
    client, raw = site.client(), site.raw()
    site.worker()
    large = numbered(2000, width=384)
    jobs = [
        client.submit(model, large, result_ttl=0.5, idempotency_key=model) for model in ("double", "typo")
    ]
    jobs += client.submit_many("double", [numbered(1)] * 3, result_ttl=0.5)
    for finish_first in (True, False):
        deleted = client.submit("double", large, idempotency_key="deleted")
        if finish_first:
            deleted.wait(30)
        deleted.delete()

    def kinds():
        return {key.split(b":")[1].decode() for key in raw.scan_iter(site.key("*"))}

    metrics = {"window", "totals", "limit", "backlog_history", "unknown_models", "speed", "speeds_read"}
    workers = {"catalogue", "about", "replicas", "workers", "consumed", "swept", "grace", "memory", "celery"}
    eventually(lambda: kinds() <= metrics | workers | {"discovery", "task_format"})
    assert site.lasting_keys() == []
    with pytest.raises(JobNotFound):
        jobs[0].status()


def test_many_jobs_in_and_out_at_once(client):
    inputs = [numbered(1 + n % 3, n) for n in range(700)]
    inputs[300] = numbered(3000, width=384)
    jobs = client.submit_many("double", inputs, metadata=[{"n": n} for n in range(700)])
    for result, x in zip(client.results(jobs, timeout=60), inputs, strict=True):
        assert_doubled(result, x)
    assert jobs[699].status().metadata == {"n": 699}


def test_results_raise_or_return_each_error(client):
    good, bad = client.submit_many("double", [numbered(1), {"Z": numbered(1)}])
    first, second, third, again = client.results([good, bad.id, "nothing", good], return_exceptions=True)
    assert_doubled(first, numbered(1))
    assert (type(second), type(third), again) == (JobFailed, JobNotFound, first)
    with pytest.raises(JobFailed) as raised:
        client.results([good, bad])
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.code, copy.job_id, str(copy)) == ("invalid_input", bad.id, str(raised.value))


def test_one_bad_item_stores_none_of_the_many(site):
    with pytest.raises(InvalidInput, match="job 1: the input, row 0, holds None"):
        site.client().submit_many("double", [[[1]], [[None]]])
    assert site.client().jobs() == []


def test_one_client_serves_many_threads(client):
    with ThreadPoolExecutor(64) as threads:
        results = list(threads.map(lambda n: client.infer("double", numbered(2, n), timeout=60), range(256)))
    for n, result in enumerate(results):
        assert_doubled(result, numbered(2, n))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_client_survives_a_fork(client):
    def infer(first):
        for n in range(first, first + 20):
            assert_doubled(client.infer("double", numbered(1, n), timeout=30), numbered(1, n))

    infer(0)
    children = [multiprocessing.get_context("fork").Process(target=infer, args=(n,)) for n in (100, 200)]
    for child in children:
        child.start()
    infer(300)
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0]


def test_an_applications_own_celery_app_and_ours_leave_each_other_alone(site, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", site.redis_url.replace("/0", "/7"))
    own = celery.Celery("own")
    own.send_task("own.task", queue=site.namespace)
    site.worker()
    assert_doubled(site.client().infer("double", numbered(1), timeout=30), numbered(1))
    assert celery.current_app.main == "own"
    assert not [name for name in own.tasks if "tritonq" in name]
    with own.connection() as connection:
        assert connection.default_channel.client.llen(site.namespace) == 1


def test_the_models_are_listed(client):
    model = eventually(lambda: {each.name: each for each in client.models()}.get("double"))
    assert (model.ready, model.versions, model.config["max_batch_size"]) == (True, ["1"], 64)
    assert model.metadata["inputs"] == [{"name": "X", "datatype": "FP32", "shape": [-1, -1]}]


def test_an_absent_redis_is_named_without_its_password():
    port = free_port()
    with pytest.raises(StoreUnavailable, match=f"127.0.0.1:{port} cannot be reached") as raised:
        Client(f"redis://:hunter2@127.0.0.1:{port}").job("any").result()
    assert "hunter2" not in str(raised.value)


def test_the_async_client_does_it_all_off_the_loop(shared, monkeypatch):
    x, threads = numbered(3000, width=384), set()

    async def use():
        async with shared.async_client() as client:
            send = client._service.redis._send
            monkeypatch.setattr(
                client._service.redis, "_send", lambda *a: threads.add(threading.get_ident()) or send(*a)
            )
            job = client.job((await client.submit("double", x)).id)
            assert [part.stop async for part in job.stream(timeout=30)][-1] == 3000
            assert (await job.wait()).state == (await job.status()).state == "succeeded"
            assert_doubled(await job.result(), x)
            assert job.id in [status.id for status in await client.jobs(model="double")]
            await job.delete()
            with pytest.raises(JobNotFound):
                await job.result()
            many = await client.results(await client.submit_many("double", [x[:1], x[:2]]))
            assert_doubled(many[1], x[:2])
            results = await asyncio.gather(
                *(client.infer("double", x[n : n + 1], timeout=60) for n in range(300))
            )
            assert [result["Y"][0, 0] for result in results] == list(range(0, 600, 2))

    asyncio.run(use())
    assert threads
    assert threading.get_ident() not in threads
