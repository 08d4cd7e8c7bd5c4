"""A large job runs while it is being uploaded, and its result is fetched while it runs."""

import json
import secrets
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.deployment.valve import Valve
from tests.gateway.wire import KEYS, bearer, binary_request
from tests.lost_writes import losing_writes
from tests.models import REJECTS, UNAVAILABLE
from tests.receiver import SECRET, Receiver
from tests.rows import assert_doubled, numbered
from tests.site import Site
from tests.waiting import eventually
from tritonq import Client, JobCanceled, JobFailed, JobNotFound, QueueFull, StoreUnavailable
from tritonq.store import catalog

MB = 1_000_000
X = numbered(5000, width=1024)
"""20 MB. Workers get new rows after every 8 MiB, which here is nine blocks of 255 rows."""
EARLY_ROWS = 9 * 255 // 64 * 64
SCALED = {"triton_model": "double", "processor": "tests.processors:Scale", "pad": {"X": 0}, "trim": ["Y"]}


@pytest.fixture(scope="module")
def served(tmp_path_factory, triton):
    with Site(tmp_path_factory.mktemp("overlap"), None, triton.url) as site:
        site.redis = site.own_redis(persistent=True)
        settings = {"webhooks_secret": SECRET, "webhooks_allow": "127.0.0.1", "backoff_base": 0.001}
        site.running_worker = site.worker(lease_seconds=3, models={"scaled": SCALED}, **settings)
        site.direct, site.keys = site.client(), site.raw()
        for model in ("double", "puppet", "batcher", "counter", "whole", "plus_one", "scaled"):
            eventually(lambda model=model: "max_batch_size" in catalog_entry(site, model))
        yield site


@pytest.fixture
def site(served):
    """Every test must leave nothing behind, and no worker may ever have missed a block."""
    eventually(lambda: served.keys.exists(served.key("workers")))
    yield served
    for status in served.direct.jobs():
        served.direct.job(status.id).delete()
    eventually(lambda: not served.lasting_keys() and not keys_of_jobs(served), timeout=15)
    assert "data_lost" not in served.running_worker.log.read_text()


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


@pytest.fixture
def valve(site, threads):
    with Valve(site.redis.port, 10 * MB) as valve:
        yield valve


@pytest.fixture
def begin(site, valve, threads):
    """Starts a submit, and returns its future once the valve has stopped the upload."""

    def submit(model, inputs, settings, options):
        with Client(valve.redis_url, namespace=site.namespace, **{"redis_patience": 30} | settings) as client:
            return site.direct.job(client.submit(model, inputs, **options).id)

    def begin(model, inputs, settings=None, **options):
        future = threads.submit(submit, model, inputs, settings or {}, options)
        eventually(lambda: valve.is_holding or (future.done() and future.result()))
        return future

    yield begin
    valve.allow()


def catalog_entry(site, model):
    return json.loads(site.keys.hget(site.key("catalogue"), model) or "{}")


def keys_of(site, *kinds):
    return [key for kind in kinds for key in site.keys.keys(site.key(f"{kind}:*"))]


def keys_of_jobs(site):
    return keys_of(site, "job", "input", "output", "idempotency", "task", "members", "notice")


def draft(site):
    (key,) = keys_of(site, "job")
    return json.loads(site.keys.get(key))


def wait_until_workers_rest(site):
    """With no task there is no message, lease or permit, so nothing can spin."""
    eventually(lambda: draft(site).get("messages") and not keys_of(site, "task", "permits"))


def ended_jobs(site):
    totals = [model.total for model in site.direct.stats().models.values()]
    return sum(each.succeeded + each.failed + each.canceled + each.timed_out for each in totals)


def assert_no_job(site):
    assert site.direct.jobs() == []
    assert not any(model.backlog_jobs or model.backlog_rows for model in site.direct.stats().models.values())
    assert not keys_of(site, "idempotency", "notice")


def test_a_draft_may_have_shared_inputs_padding_and_a_processor(site, begin, valve):
    rows = [row[: 1024 - number % 3] for number, row in enumerate(X)]
    submit = begin("scaled", {"X": rows}, shared={"BY": 4})
    wait_until_workers_rest(site)
    assert draft(site)["rows_done"] > 1000
    valve.allow()
    answers = submit.result().result(60)["Y"]
    assert all(np.array_equal(answer, 8 * row) for answer, row in zip(answers, rows, strict=True))


def test_rows_run_during_the_upload_and_the_job_begins_with_its_submit(site, begin, valve, journal):
    options = {"parameters": journal.parameters(), "idempotency_key": "one", "metadata": {"user": 7}}
    with Receiver() as receiver:
        submit = begin("double", X, webhook=receiver.url, deadline=50, **options)
        wait_until_workers_rest(site)
        assert sorted(journal.rows()) == list(range(EARLY_ROWS))
        assert_no_job(site)
        with pytest.raises(JobNotFound):
            site.direct.job(draft(site)["id"]).cancel()

        seconds, microseconds = site.keys.time()
        valve.allow()
        job = submit.result()
        assert_doubled(job.result(30), X)
        eventually(lambda: job.status().deliveries["webhook"].state != "pending")
        assert [post.status["state"] for post in receiver.posts] == ["succeeded"]
    assert sorted(journal.rows()) == list(range(len(X)))
    assert len(journal.calls()) == -(-len(X) // 64)
    status, record = job.status(), draft(site)
    assert (status.run, status.metadata) == (1, {"user": 7})
    assert status.created_at <= status.started_at <= status.finished_at
    assert record["deadline_at"] - 50_000 == record["created_at"] >= 1000 * seconds + microseconds // 1000
    assert site.direct.submit("double", X, **options).id == job.id


def test_a_submit_turns_a_draft_into_a_job_that_is_counted_and_lasts(site, begin, valve):
    x = numbered(5000, width=1024, at_4999=UNAVAILABLE)
    submit = begin("double", x)
    wait_until_workers_rest(site)
    valve.allow()
    job = submit.result()
    eventually(lambda: job.status().rows_done == 4992)
    stats = site.direct.stats().models["double"]
    assert (stats.backlog_jobs, stats.backlog_rows) == (1, 8)
    assert [status.id for status in site.direct.jobs("running")] == [job.id]
    assert [site.keys.ttl(key) for key in keys_of(site, "job", "input", "output")] == [-1] * 3


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_a_producer_that_stops_part_way_leaves_no_job_and_no_key(site, valve, journal, how):
    # A killed producer's keys must expire, and an interrupted one must remove them well before they would.
    # This test has its own model. After the other tests' quick calls, a model gets long bursts, and a burst
    # of slow calls could outlast the upload.
    code = f"""
import signal, sys, numpy, tritonq
from tritonq.store import jobs, payloads
signal.signal(signal.SIGINT, signal.default_int_handler)
payloads._SLOWEST_BYTES_PER_MS = 10**6
jobs.UPLOAD_TTL_MS = payloads.UPLOAD_TTL_MS = {4_000 if how == signal.SIGKILL else 600_000}
tritonq.Client().submit("batcher", numpy.ones({X.shape}, "f"), parameters={journal.parameters(sleep=0.1)},
                        idempotency_key="one", webhook=sys.argv[1])
"""
    ended, environ = ended_jobs(site), site.environ(redis_url=valve.redis_url)
    with Receiver() as receiver:
        with subprocess.Popen([sys.executable, "-c", code, receiver.url], env=environ) as producer:
            try:
                eventually(lambda: keys_of(site, "output"))
                producer.send_signal(how)
                producer.wait(30)
            finally:
                producer.kill()
        assert_no_job(site)
        eventually(lambda: not keys_of_jobs(site) and not site.lasting_keys())
        assert not receiver.posts
    assert ended_jobs(site) == ended
    assert len(journal.rows()) < EARLY_ROWS


def test_a_failure_during_the_upload_is_told_after_the_submit(site, begin, valve):
    ended = ended_jobs(site)
    with Receiver() as receiver:
        submit = begin("double", {"TYPO": X}, webhook=receiver.url)
        wait_until_workers_rest(site)
        assert_no_job(site)
        assert ended_jobs(site) == ended
        valve.allow()
        job = submit.result()
        with pytest.raises(JobFailed, match="TYPO") as raised:
            job.result(0)
        assert (raised.value.code, ended_jobs(site)) == ("invalid_input", ended + 1)
        eventually(lambda: job.status().deliveries["webhook"].state != "pending")
        assert [post.status["state"] for post in receiver.posts] == ["failed"]
        assert [status.id for status in site.direct.jobs("failed")] == [job.id]
        eventually(lambda: not site.lasting_keys())
        assert job.retry().run == 2
        assert job.wait(30).error.code == "invalid_input"
        eventually(lambda: not keys_of(site, "notice"))


def test_bad_rows_are_judged_against_the_whole_input(site, begin, valve):
    x = numbered(80, width=65_536)
    x[:40] = REJECTS
    submit = begin("puppet", x, on_row_error="skip")
    wait_until_workers_rest(site)
    valve.allow()
    result = submit.result().result(60)
    assert sorted(result.errors) == list(range(40))
    np.testing.assert_array_equal(result["Y"][40:], 2 * x[40:])


def test_ragged_rows_run_during_the_upload(site, begin, valve, journal):
    rows = [np.full(4000 + 1000 * (row % 3), row, np.float32) for row in range(1000)]
    submit = begin("double", {"X": rows}, parameters=journal.parameters())
    eventually(journal.rows)
    valve.allow()
    for answer, row in zip(submit.result().result(30)["Y"], rows, strict=True):
        np.testing.assert_array_equal(answer, 2 * row)
    assert sorted(journal.rows()) == list(range(1000))


def test_decoupled_rows_run_during_the_upload(site, begin, valve, monkeypatch):
    monkeypatch.setattr("tritonq.client.upload.BLOCK_BYTES", 8)
    for module in ("jobs", "payloads"):
        monkeypatch.setattr(f"tritonq.store.{module}.PIPELINED_BYTES", 1)
    counts = np.array([[3], [0], [1], [2]] * 15, np.int32)
    valve.allow(200_000)
    submit = begin("counter", counts)
    eventually(lambda: draft(site)["rows_done"])
    assert site.keys.ttl(*keys_of(site, "output")) > 0
    valve.allow()
    responses = submit.result().result(30).responses
    assert [[each["TOKEN"].item() for each in row] for row in responses] == [[0, 1, 2], [], [0], [0, 1]] * 15


@pytest.mark.parametrize(
    ("model", "options"),
    [("whole", {}), ("plus_one", {}), ("double", {"sequence_ids": [1] * len(X)}), ("typo", {})],
    ids=["whole", "stateful", "sequences", "unknown"],
)
def test_a_job_that_may_need_all_its_rows_waits_for_them(site, begin, valve, model, options):
    submit = begin(model, X, **options)
    assert not keys_of(site, "job", "task")
    valve.allow()
    submit.result()


def test_a_model_that_takes_its_input_whole_gets_it_whole_whatever_the_catalog_says(
    site, begin, valve, journal
):
    entry = catalog_entry(site, "whole")
    site.keys.hset(site.key("catalogue"), "whole", json.dumps(entry | {"max_batch_size": 8, "chunk_rows": 8}))
    submit = begin("whole", X, parameters=journal.parameters())
    site.keys.hset(site.key("catalogue"), "whole", json.dumps(entry))
    wait_until_workers_rest(site)
    assert not journal.calls()
    valve.allow()
    assert_doubled(submit.result().result(30), X)
    assert {len(call["rows"]) for call in journal.calls()} == {len(X)}


def test_nothing_starts_early_beside_a_worker_of_an_earlier_release(site, begin, valve):
    redis = site.direct._service.redis
    catalog.check_in(redis, "earlier", catalog.WorkerInfo("host", 1, 1, 1, {"other": True}))
    submit = begin("double", X)
    catalog.check_in(redis, "earlier", None)
    assert not keys_of(site, "job", "task")
    valve.allow()
    assert_doubled(submit.result().result(30), X)


def test_of_two_uploads_with_one_idempotency_key_one_becomes_the_job(site, begin, valve):
    key = secrets.token_hex(4)
    slow = begin("double", X, idempotency_key=key)
    wait_until_workers_rest(site)
    job = site.direct.submit("double", X, idempotency_key=key)
    valve.allow()
    assert slow.result().id == job.id
    assert keys_of(site, "job") == [site.key(f"job:{job.id}").encode()]
    assert_doubled(job.result(30), X)


def test_admission_counts_only_the_bytes_that_are_still_to_come(site, begin, valve):
    x = numbered(10_000, width=1024)
    submit = begin("double", x)
    wait_until_workers_rest(site)
    valve.allow(20 * MB)
    eventually(lambda: valve.is_holding)
    wait_until_workers_rest(site)

    def submit_with_room(room):
        info = site.keys.info("memory")
        used = info["used_memory"] - info["mem_not_counted_for_evict"]
        site.client(max_store_bytes=used + room).submit("double", X[:1])

    # 21 MB are to come. The blocks freed since the workers last got rows count too, but not the earlier 8 MB.
    submit_with_room(34 * MB)
    with pytest.raises(QueueFull):
        submit_with_room(18 * MB)
    valve.allow()
    assert_doubled(submit.result().result(30), x)


def test_output_that_does_not_fit_fails_the_job_after_its_submit(site, begin, valve):
    limit = int((site.keys.info("memory")["used_memory"] + 30 * MB) / 0.8)
    submit = begin("double", X, {"max_store_bytes": limit}, priority="low", parameters={"widen": 8})
    wait_until_workers_rest(site)
    assert_no_job(site)
    valve.allow()
    assert submit.result().status().error.code == "store_full"
    assert not keys_of(site, "output")


def test_the_gateway_s_uploads_start_early_too(site, valve, threads, journal):
    gateway = site.gateway(redis_url=valve.redis_url, gateway_keys=f"web:{KEYS['web']}", redis_patience=30)
    request = binary_request(X, parameters=journal.parameters())
    with httpx.Client(base_url=gateway.url, headers=bearer("web"), timeout=60, trust_env=False) as http:
        posted = threads.submit(http.post, "/v2/models/double/jobs", **request)
        eventually(journal.rows)
        assert_no_job(site)
        valve.allow()
        job_id = posted.result().json()["id"]
        assert http.get(f"/v2/jobs/{job_id}").status_code == 200
    gateway.kill()
    assert_doubled(site.direct.job(job_id).result(30), X)


def test_a_result_is_fetched_while_its_job_runs(site, valve, threads):
    job = site.direct.submit("double", numbered(1000, width=1024, at_999=UNAVAILABLE))
    with Client(valve.redis_url, namespace=site.namespace) as client:
        result = threads.submit(client.job(job.id).result, 60)
        eventually(lambda: valve.downloaded > 960 * 4096)
        assert job.status().state == "running"
        job.cancel()
        with pytest.raises(JobCanceled):
            result.result()


def test_rows_whose_early_commits_redis_loses_run_again(site, begin, valve):
    submit = begin("double", X, parameters={"sleep": 0.03})
    with losing_writes(site.redis):
        done = draft(site)["rows_done"]
        eventually(lambda: draft(site)["rows_done"] > done or done == EARLY_ROWS)
    valve.allow()
    assert_doubled(submit.result().result(60), X)


def test_an_upload_whose_blocks_redis_loses_makes_no_job(site, begin, valve, journal):
    submit = begin("double", numbered(10_000, width=1024), parameters=journal.parameters())
    wait_until_workers_rest(site)
    with losing_writes(site.redis):
        valve.allow(20 * MB)
        eventually(lambda: valve.is_holding)
    valve.allow()
    with pytest.raises(StoreUnavailable, match="lost part of the upload"):
        submit.result()
    assert_no_job(site)
    assert not keys_of(site, "job", "input", "output")
    assert max(journal.rows()) < 18 * 255
