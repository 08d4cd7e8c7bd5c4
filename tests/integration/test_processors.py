"""Processors, second names and padding: what the worker does to a chunk before and after Triton."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import tritonclient.grpc as grpcclient

from tests.fixtures import served_fixtures
from tests.gateway.wire import KEYS, bearer
from tests.models import MODELS, config, tensor
from tests.models.ordinary import DYNAMIC, by_request
from tests.processors import tokenize
from tests.waiting import eventually
from tritonq import InvalidSettings, JobFailed
from tritonq_workers.settings import WorkerSettings

BATCH = 32
PAD = {"input_ids": 0, "attention_mask": 0}


def encoder(max_batch_size, more=""):
    rows = [] if max_batch_size else [-1]
    inputs = [tensor(name, "INT64", [*rows, -1]) for name in PAD]
    outputs = [tensor("states", "FP32", [*rows, -1, 2]), tensor("total", "FP32", [*rows, 1])]
    return "encoder.py", config(max_batch_size, inputs, outputs, more)


def processor(name, model="bert", **more):
    return {"triton_model": model, "processor": f"tests.processors:{name}", **more}


IN_TRITON = {
    "bert": encoder(BATCH, DYNAMIC),
    "unbatched": encoder(0),
    "detector": by_request("objects", 8, DYNAMIC),
    "counter": MODELS["counter"],
    "plus_one": MODELS["plus_one"],
}
WORKING = {
    "embed": processor("Embed", processor_args={"scale": 2}, share_requests=True, request_timeout=2),
    "patient": processor("Embed", processor_args={"scale": 2}),
    "tokenize": processor("Tokenize", "unbatched", batch_size=4),
    "spell": processor("Spell", pad=PAD),
    "tags": processor("Tags", "detector", share_requests=True),
    "padded": {"triton_model": "bert", "pad": PAD, "trim": ["states"], "share_requests": True},
    "small_chunks": {"triton_model": "bert", "pad": PAD, "max_chunk_bytes": 10_000},
}
REFUSED = {
    "stateful": (processor("Tags", "plus_one"), "'plus_one' is stateful"),
    "decoupled": ({"triton_model": "counter", "pad": {"COUNT": 0}}, "'counter' is decoupled"),
    "no_batches": ({"triton_model": "unbatched", "pad": PAD}, "has max_batch_size 0"),
    "pad_typo": ({"triton_model": "bert", "pad": {"input_id": 0}}, "did you mean 'input_ids'"),
    "pad_value": ({"triton_model": "bert", "pad": {"input_ids": 0.5}}, "0.5 for 'input_ids'"),
    "trim_fixed": ({"triton_model": "bert", "pad": PAD, "trim": ["total"]}, "has no variable axis"),
}

triton, served, client = served_fixtures(
    IN_TRITON, models=WORKING | {name: table for name, (table, _) in REFUSED.items()}
)


@pytest.fixture(scope="module")
def direct(triton):
    """Returns Triton's own answer for one row of token ids, with no padding."""
    with grpcclient.InferenceServerClient(triton.url) as server:

        def states(ids):
            row = np.array([list(ids)], np.int64)
            inputs = [grpcclient.InferInput(name, row.shape, "INT64") for name in PAD]
            inputs[0].set_data_from_numpy(row)
            inputs[1].set_data_from_numpy(np.ones_like(row))
            return server.infer("bert", inputs).as_numpy("states")[0]

        yield states


def texts(count):
    random = np.random.default_rng(count)
    return [bytes(random.integers(97, 123, random.integers(1, 60)).tolist()) for _ in range(count)]


def token_rows(count):
    random = np.random.default_rng(count)
    return [random.integers(1, 1000, random.integers(4, 257)) for _ in range(count)]


def tokens(rows):
    return {"input_ids": rows, "attention_mask": [np.ones_like(row) for row in rows]}


def embeddings(direct, given, scale=2):
    return [(scale * direct(text).sum(axis=0)).tolist() for text in given]


def fill(journal):
    return len(journal.rows()) / (BATCH * len(journal.calls()))


def real_tokens(journal):
    return sum(journal.rows()) / sum(len(call["rows"]) * call["width"] for call in journal.calls())


def is_gone(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def command(site, *words, **settings):
    line = [sys.executable, "-m", "tritonq", *words]
    return subprocess.run(line, env=site.environ(**settings), capture_output=True, text=True, timeout=100)


def test_texts_run_grouped_by_length_and_come_back_in_order(client, direct, journal):
    given = texts(300)
    result = client.infer("embed", given, parameters=journal.parameters(), timeout=60)
    assert result["EMBEDDING"].tolist() == embeddings(direct, given)
    assert result["LENGTH"].dtype == np.int32
    assert result["LENGTH"].tolist() == [[len(text)] for text in given]
    assert fill(journal) > 0.8
    assert real_tokens(journal) > 0.85


def test_small_jobs_share_a_processed_request(client, direct, journal):
    given = texts(100)
    jobs = client.submit_many(
        "embed", [[t] for t in given], parameters=journal.parameters(), outputs=["EMBEDDING"]
    )
    results = list(client.results(jobs, 60))
    assert [result["EMBEDDING"][0].tolist() for result in results] == embeddings(direct, given)
    assert list(results[0]) == ["EMBEDDING"]
    assert len(journal.calls()) < 20


def test_preprocessing_overlaps_the_calls_in_flight(client, journal, tmp_path):
    notes = tmp_path / "notes"
    inputs = {"TEXT": ["a", "b", "c", "d"], "NOTE": [str(notes)] * 4}
    client.infer("embed", inputs, batch_size=1, parameters=journal.parameters(sleep=0.4), timeout=60)
    preprocessed = sorted(float(line.split()[0]) for line in notes.read_text().splitlines())
    assert preprocessed[1] < journal.calls()[0]["to"]


def test_either_method_may_be_left_out(client, direct):
    given = [b"ab", b"cd", b"ef", b"gh", b"ij"]
    states = client.infer("tokenize", given, timeout=60)["states"]
    assert states.tolist() == [direct(text).tolist() for text in given]
    words = [np.array(list(word)) for word in (b"abc", b"d", b"ef")]
    letters = client.infer("spell", tokens(words), timeout=60)["LETTERS"]
    assert [row.tolist() for row in letters] == [[b"a\0", b"b\0", b"c\0"], [b"d\0"], [b"e\0", b"f\0"]]


def test_every_interface_sees_the_declared_tensors(served, client, direct, tmp_path):
    (model,) = [each for each in client.models() if each.name == "embed"]
    assert model.ready
    assert model.metadata["inputs"][0] == {"name": "TEXT", "datatype": "BYTES", "shape": [-1, 1]}
    assert [each["name"] for each in model.config["output"]] == ["EMBEDDING", "LENGTH"]
    for inputs, options, says in [
        (tokenize([b"a"]), {}, "model 'embed' takes 'TEXT'"),
        (["a"], {"outputs": ["states"]}, "model 'embed' gives 'EMBEDDING'"),
    ]:
        with pytest.raises(JobFailed, match=says):
            client.infer("embed", inputs, timeout=60, **options)

    gateway = served.gateway(gateway_keys=f"web:{KEYS['web']}")
    answer = httpx.get(f"{gateway.url}/v2/models/embed", headers=bearer("web"), trust_env=False)
    assert answer.json() == model.metadata
    (tmp_path / "in.txt").write_text("hello\n")
    ran = command(served, "submit", "embed", tmp_path / "in.txt", "-o", tmp_path / "out.npz")
    assert ran.returncode == 0, ran.stderr
    assert np.load(tmp_path / "out.npz")["EMBEDDING"].tolist() == embeddings(direct, [b"hello"])


@pytest.mark.parametrize(
    ("bad", "code", "says"),
    [
        (b"raise before", "invalid_input", "preprocess of .*Embed' raised ValueError: cannot read this text"),
        (b"raise after", "invalid_input", "postprocess of .*Embed' raised KeyError"),
        (b"x" * 301, "invalid_input", "too many tokens"),
        (b"crash", "model_error", r"crashed its process \(Segmentation fault"),
    ],
    ids=["preprocess", "postprocess", "model", "crash"],
)
def test_a_failure_is_narrowed_to_its_row(served, client, direct, bad, code, says):
    good = texts(9)
    failing, *others = client.submit_many("embed", [[b"a", bad], *([text] for text in good)])
    with pytest.raises(JobFailed, match=f"row 1: .*{says}") as failure:
        failing.result(60)
    assert (failure.value.code, failure.value.row) == (code, 1)
    assert [result["EMBEDDING"][0].tolist() for result in client.results(others, 60)] == embeddings(
        direct, good
    )

    result = client.infer("embed", [*good[:4], bad, *good[4:]], on_row_error="skip", timeout=60)
    assert list(result.errors) == [4]
    assert result["EMBEDDING"][result.valid].tolist() == embeddings(direct, good)
    if bad == b"raise before":
        assert 'raise ValueError("cannot read this text")' in served.log.read_text()


def test_other_jobs_run_while_a_processor_hangs(client, direct, tmp_path):
    notes = tmp_path / "notes"
    hanging = client.submit("patient", {"TEXT": ["hang"], "NOTE": [str(notes)]})
    eventually(notes.exists)
    assert client.infer("patient", [b"ab"], timeout=60)["EMBEDDING"].tolist() == embeddings(direct, [b"ab"])
    eventually(lambda: hanging.status().state == "running")  # A small job shows that at its first renewal.
    assert not is_gone(notes.read_text().split()[1])
    hanging.cancel()


def test_a_hanging_row_among_many_costs_two_timeouts(client, tmp_path):
    notes, given = tmp_path / "notes", ["fine"] * 20 + ["hang"] + ["fine"] * (BATCH - 21)
    with pytest.raises(JobFailed, match=r"row 20: .*no answer within 2 s \(request_timeout\)") as failure:
        client.infer("embed", {"TEXT": given, "NOTE": [str(notes)] * BATCH}, timeout=60)
    assert failure.value.code == "model_error"
    hung = [line.split()[1] for line in notes.read_text().splitlines() if line.startswith("hang")]
    assert len(hung) == 2
    assert all(map(is_gone, hung))


def test_a_job_waits_while_a_processor_cannot_be_started_again(site, direct, tmp_path):
    needed, client = tmp_path / "vocabulary", site.client()
    needed.touch()
    site.worker(models={"embed": processor("Embed", processor_args={"needs": str(needed)})})
    client.infer("embed", ["a"], timeout=60)
    needed.unlink()
    crashing = client.submit("embed", ["crash"])
    eventually(lambda: "cannot be loaded" in (crashing.status().detail or ""), timeout=60)
    crashing.cancel()
    job = client.submit("embed", ["ab"])
    eventually(lambda: "FileNotFoundError" in (job.status().detail or ""), timeout=60)
    assert not site.raw().keys(site.key("pause:*"))
    needed.touch()
    assert job.result(60)["EMBEDDING"].tolist() == embeddings(direct, [b"ab"], scale=1)


def test_a_slow_processor_gets_more_chunks_at_once_than_the_model_needs(site, tmp_path):
    site.worker(models={"slow": processor("Slow", processor_args={"folder": str(tmp_path)})})
    job = site.client().submit("slow", ["a"] * 2000, batch_size=1)
    eventually(lambda: len(list(tmp_path.glob("*.busy"))) == 4, timeout=60)
    job.cancel()


@pytest.mark.parametrize(
    ("bad", "says"),
    [
        ("drop before", "preprocess .* 'input_ids' has 2 rows for a chunk of 1"),
        ("drop after", "postprocess .* 'EMBEDDING' has 0 rows for a chunk of 1"),
        ("extra", "'SURPRISE' is not declared"),
        ("narrow", r"rows of shape \[1\] do not fit 'EMBEDDING'"),
    ],
)
def test_a_wrong_answer_fails_only_its_job_by_name(client, direct, bad, says):
    failing, other = client.submit_many("embed", [[bad], ["fine"]], on_row_error="skip")
    with pytest.raises(JobFailed, match=says) as failure:
        failing.result(60)
    assert failure.value.code == "model_error"
    assert other.result(60)["EMBEDDING"].tolist() == embeddings(direct, [b"fine"])


def test_a_processor_cannot_hide_a_misaligned_output(served, client):
    pictures = [[2, 7], [1, 9], [3, 1]]
    jobs = client.submit_many("tags", [[picture] for picture in pictures])
    assert [result["TAGS"].item() for result in client.results(jobs, 60)] == [14, 9, 3]
    assert served.raw().exists(served.key("misaligned:1:detector"))
    with pytest.raises(JobFailed, match=r"output 'Y' has shape \[6, 2\] for a chunk of 3 rows"):
        client.infer("tags", pictures, timeout=60)
    assert client.infer("tags", pictures, batch_size=1, timeout=60)["TAGS"].tolist() == [[14], [9], [3]]


@pytest.mark.parametrize("model", REFUSED)
def test_settings_that_do_not_fit_the_model_are_refused_by_name(client, model):
    with pytest.raises(JobFailed, match=rf"{REFUSED[model][1]}.*\[models.{model}\]"):
        client.infer(model, [[1]], timeout=60)
    assert not next(each for each in client.models() if each.name == model).ready


def test_a_job_cannot_name_code(client):
    with pytest.raises(JobFailed) as failure:
        client.infer("tests.processors:Embed", ["a"], timeout=60)
    assert failure.value.code == "model_not_found"


def test_a_processor_that_cannot_be_loaded_stops_the_worker(site):
    cases = [
        ({"processor": "tests.nothing:Embed"}, "No module named 'tests.nothing'", "threads"),
        (processor("Embed", processor_args={"size": 1}), "unexpected keyword argument 'size'", "prefork"),
        (processor("Mistyped"), "unknown datatype 'FLOAT'", "threads"),
    ]
    with ThreadPoolExecutor() as threads:
        runs = threads.map(lambda case: command(site, "worker", models={"m": case[0]}, pool=case[2]), cases)
    for ran, (_, says, _) in zip(runs, cases, strict=True):
        assert ran.returncode == 1
        assert "[models.m]: processor 'tests." in ran.stderr.splitlines()[-1]
        assert says in ran.stderr.splitlines()[-1]


def test_prefork_replaces_a_processors_process_and_leaves_none_behind(site, direct, tmp_path):
    worker = site.worker(pool="prefork", concurrency=1, models={"embed": processor("Embed")})
    client, notes, given = site.client(), tmp_path / "notes", texts(40)

    def run():
        result = client.infer("embed", {"TEXT": given, "NOTE": [str(notes)] * len(given)}, timeout=60)
        assert result["EMBEDDING"].tolist() == embeddings(direct, given, scale=1)
        return int(notes.read_text().split()[-1])

    def hang():
        notes.unlink()
        job = client.submit("embed", {"TEXT": ["hang"], "NOTE": [str(notes)]})
        return job, int(eventually(lambda: notes.exists() and notes.read_text()).split()[-1])

    os.kill(run(), signal.SIGKILL)
    run()
    job, pid = hang()
    job.cancel()
    eventually(lambda: is_gone(pid))  # Each wait is far shorter than request_timeout.
    job, pid = hang()
    worker.signal(signal.SIGTERM)
    eventually(lambda: not worker.running and is_gone(pid))
    assert job.status().error is None


@pytest.mark.parametrize("rows_a_job", [500, 10, 1])
def test_padded_rows_fill_their_batches(client, direct, journal, rows_a_job):
    rows = token_rows(500)
    inputs = [tokens(rows[at : at + rows_a_job]) for at in range(0, 500, rows_a_job)]
    jobs = client.submit_many("padded", inputs, parameters=journal.parameters())
    states = [row for result in client.results(jobs, 60) for row in result["states"]]
    assert [len(row) for row in states] == [len(row) for row in rows]
    for at in range(0, 500, 10):
        np.testing.assert_array_equal(states[at], direct(rows[at]))
    assert fill(journal) >= 0.8
    assert real_tokens(journal) >= 0.8
    assert all(call["width"] == max(call["rows"]) for call in journal.calls())


def test_a_row_that_is_too_long_costs_no_neighbour(client, direct):
    rows = [*token_rows(6), np.ones(301, np.int64)]
    result = client.infer("padded", tokens(rows), on_row_error="skip", timeout=60)
    assert list(result.errors) == [6]
    assert [row.tolist() for row in result["states"][:6]] == [direct(row).tolist() for row in rows[:6]]


def test_padding_counts_towards_max_chunk_bytes(client, journal):
    rows = [np.ones(length, np.int64) for length in [4] * 20 + [300]]
    client.infer("small_chunks", tokens(rows), parameters=journal.parameters(), timeout=60)
    assert sorted(call["width"] for call in journal.calls()) == [4, 300]


def test_nothing_is_padded_without_the_setting_and_doctor_suggests_it(served, client, journal):
    client.infer("bert", tokens(token_rows(100)), parameters=journal.parameters(), timeout=60)
    assert real_tokens(journal) == 1
    eventually(lambda: int(served.raw().hget(served.key("totals:bert"), "chunk_rows") or 0) >= 100)
    tables = {name: REFUSED[name][0] for name in ("stateful", "pad_typo")} | {"padded": WORKING["padded"]}
    findings = json.loads(command(served, "doctor", "--json", models=tables).stdout)
    (suggestion,) = [each for each in findings if "of its batches" in each["message"]]
    assert "pad = { input_ids = 0, attention_mask = 0 } in [models.bert]" in suggestion["fix"]
    problems = " ".join(each["message"] for each in findings if each["level"] == "problem")
    assert all(REFUSED[name][1] in problems for name in ("stateful", "pad_typo"))
    assert "model 'padded' version 1 is ready" in [each["message"] for each in findings]


def test_two_names_share_one_limit_also_for_jobs_that_came_before_the_worker(site, journal):
    client, names = site.client(), ["bert", "first", "second"]
    options = {"batch_size": 1, "parameters": journal.parameters(sleep=0.03)}

    def run_all():
        jobs = [client.submit(name, tokens(token_rows(3)), **options) for name in names]
        return lambda: list(client.results(jobs, 60))

    site.raw().sadd(site.key("gates"), "first")  # As when another of its tasks waits, so this one is parked.
    site.raw().hset(site.key("permits:first"), "a task", "small 1")
    wait = run_all()
    assert site.raw().exists(site.key("parked:small:first"))
    site.worker(
        models={"first": {"triton_model": "bert", "max_in_flight": 1}, "second": {"triton_model": "bert"}}
    )
    wait()
    run_all()()
    assert [call["requests"] for call in journal.calls()] == [1] * 18
    assert not site.raw().keys(site.key("limit:*"))  # The tuner knows the limit under every name.
    eventually(lambda: not site.lasting_keys())


def test_a_second_name_has_its_triton_models_settings_but_not_its_padding():
    tables = {
        "bert": {"batch_size": 4, "retries": 1, "pad": PAD},
        "other": {"triton_model": "bert", "retries": 2},
    }
    settings = WorkerSettings.load(models=tables).of_model("other")
    assert (settings.batch_size, settings.retries, settings.pad) == (4, 2, {})


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"pad": PAD}, r"put it under \[models.NAME\]"),
        ({"models": {"a": {"trim": ["Y"]}}}, "set pad too"),
        ({"models": {"a": {"processor": "steps.py"}}}, "package.module:Class"),
        ({"models": {"a": {"processor_args": {"x": 1}}}}, "needs a processor"),
        ({"models": {"a": {"triton_model": "b"}, "b": {"triton_model": "c"}}}, "give Triton's own name"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_start(settings, says):
    with pytest.raises(InvalidSettings, match=says):
        WorkerSettings.load(**settings)
