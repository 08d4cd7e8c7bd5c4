"""The job commands, against a running worker. Only what needs a process of its own gets one."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests.models import REJECTS
from tests.waiting import eventually
from tritonq.cli import main

TRITONQ = [sys.executable, "-m", "tritonq"]


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def tritonq(shared, client, tmp_path, monkeypatch, capsys):
    """Runs a command line in this process and a folder of its own, after writing the files given."""
    eventually(client.models)
    monkeypatch.chdir(tmp_path)
    for name, value in shared.env().items():
        monkeypatch.setenv(name, value)

    def run(command, **files):
        for suffix, text in files.items():
            Path(f"in.{suffix}").write_text(text)
        monkeypatch.setattr(sys, "argv", ["tritonq", *shlex.split(command)])
        with pytest.raises(SystemExit) as caught:
            main()
        return Ran(caught.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def no_worker(tritonq, site, monkeypatch):
    monkeypatch.setenv("TRITONQ_NAMESPACE", site.namespace)
    return site


def arrays(path):
    return {name: array.tolist() for name, array in np.load(path).items()}


def test_a_large_array_goes_in_and_comes_back(tritonq):
    np.save("in.npy", x := np.arange(5000 * 128, dtype="f4").reshape(5000, 128))
    ran = tritonq("submit double in.npy -o out.npy --json")
    assert (ran.code, ran.records[0]["state"], ran.records[0]["rows_done"]) == (0, "succeeded", 5000)
    np.testing.assert_array_equal(np.load("out.npy"), 2 * x, strict=True)


def test_the_id_is_printed_and_a_later_result_still_knows_the_lines(tritonq):
    Path("in.csv").write_text("Pets\r\n\r\nName;Times\r\nçat;2\r\n\r\n007;1\r\n", "utf-16", newline="")
    job_id = tritonq("submit text in.csv -c text=name").out
    assert re.fullmatch(r"\w{32}\n", job_id)
    assert tritonq(f"result {job_id} --only REPEATED").records == [
        {"row": 0, "line": 4, "outputs": {"REPEATED": ["çatçat"]}},
        {"row": 1, "line": 6, "outputs": {"REPEATED": ["007"]}},
    ]
    assert tritonq(f"result {job_id} -o out.npz").code == 0
    saved = arrays("out.npz")
    assert (saved["REPEATED"], saved["LENGTH"], saved["_line"]) == ([["çatçat"], ["007"]], [[4], [3]], [4, 6])
    assert "not on consecutive lines" in tritonq(f"result {job_id} -o out.npy --only LENGTH").err
    assert "choose one with --only" in tritonq(f"result {job_id} -o out.npy").err
    assert "did you mean 'LENGTH'" in tritonq(f"result {job_id} --only length").err
    assert np.load("out.npy").tolist() == [[4], [3]]


def test_ragged_rows(tritonq):
    ran = tritonq("submit double in.jsonl -o -", jsonl="[1, 2, 3]\n[4]\n")
    assert [each["outputs"]["Y"] for each in ran.records] == [[2, 4, 6], [8]]
    refused = tritonq("submit double in.jsonl -o out.npy")
    assert refused.code == 2 and "differ in shape" in refused.err and not Path("out.npy").exists()
    tritonq(re.search(r"tritonq (result \w+ -o) FILE", refused.err)[1] + " out.npz")
    assert arrays("out.npz") == {"Y": [2, 4, 6, 8], "Y.shapes": [[3], [1]], "_line": [1, 2]}


def test_skipped_rows_keep_their_place_and_are_named_by_line(tritonq):
    ran = tritonq("submit double in.txt --on-row-error skip -o -", txt=f"1\n\n{REJECTS}\n3\n")
    assert [each.get("outputs") for each in ran.records] == [{"Y": [2]}, None, {"Y": [6]}]
    assert ran.records[1]["line"] == 3 and "out of range" in ran.records[1]["error"]
    assert ran.code == 0 and re.search(r"1 of 3 rows.*\n.*line 3: .*out of range", ran.err)
    tritonq("submit double in.txt --on-row-error skip -o out.npz")
    np.testing.assert_equal(
        arrays("out.npz"), {"Y": [[2], [np.nan], [6]], "_line": [1, 3, 4], "_valid": [1, 0, 1]}
    )


def test_decoupled_responses(tritonq):
    ran = tritonq("submit counter in.txt --on-row-error skip -o -", txt="2\n0\n1\n-1\n")
    tokens = [[np.ravel(each["TOKEN"]).item() for each in row["responses"]] for row in ran.records]
    assert tokens[:3] == [[0, 1], [], [0]] and "broke off" in ran.records[3]["error"]
    tritonq("submit counter in.txt -o out.npz", txt="2\n0\n1\n")
    saved = arrays("out.npz")
    assert (np.ravel(saved["TOKEN"]).tolist(), saved["TOKEN.rows"]) == ([0, 1, 0], [0, 0, 2])


def test_an_output_that_is_not_rows_is_not_dealt_out_to_them(tritonq):
    np.savez("in.npz", x=[[1, 2], [3, 4]], by=[10])
    assert tritonq("submit scale in.npz -o -").records == [
        {"row": 0, "rows": 2, "outputs": {"TOTAL": [40, 60]}}
    ]
    tritonq("submit scale in.npz -o out.npy")
    assert np.load("out.npy").tolist() == [40, 60]


def test_a_column_labels_sequences(tritonq):
    ran = tritonq("submit running_sum in.csv --sequence-ids who -o -", csv="who,x\na,1\nb,10\na,2\n")
    assert [each["outputs"]["Y"] for each in ran.records] == [[1], [10], [3]]


def test_a_failed_job_names_the_line_and_gives_up_its_finished_rows(tritonq):
    ran = tritonq("submit text in.csv -o out.jsonl", csv="text,times\na,1\n\nb,1.5\n")
    assert ran.code == 4 and "row 1 is line 4" in ran.err and not Path("out.jsonl").exists()

    job_id = tritonq("submit narrow in.txt", txt=f"1\n{REJECTS}\n").out
    assert tritonq(f"status {job_id} --wait").code == 4
    done, partial = (
        tritonq(f"status {job_id} --json").records[0]["rows_done"],
        tritonq(f"result {job_id} --partial"),
    )
    assert (partial.code, len(partial.records)) == (4, 2) and "error" in partial.records[1]
    assert sum("outputs" in each for each in partial.records) == done


def test_a_jobs_life_and_its_exit_codes(tritonq, no_worker):
    first, job_id = (tritonq("submit double in.txt --priority HIGH", txt="1\n").out.strip() for _ in "12")
    assert re.search(r"state +queued\n.*\nwaiting +no worker", tritonq(f"status {job_id}").out)
    waited = tritonq(f"result {job_id} --timeout 0")
    assert waited.code == 7 and f"tritonq result {job_id}" in waited.err
    assert tritonq(f"cancel {job_id} --json").records[0]["state"] == "canceled"
    assert tritonq(f"result {job_id}").code == 5
    assert [each["id"] for each in tritonq("jobs --state canceled --json").records[0]] == [job_id]
    assert tritonq(f"jobs --after {job_id}").out.splitlines()[1].split()[:3] == [first, "queued", "0/1"]
    retried = tritonq(f"retry {job_id} --json").records[0]
    assert (retried["state"], retried["run"], retried["priority"]) == ("queued", 2, "high")
    assert tritonq("submit double in.txt --deadline 0.01 -o -").code == 6
    assert [tritonq(f"{command} nobody").code for command in ("status", "result", "cancel", "retry")] == [
        3
    ] * 4


def test_a_finished_job_is_neither_canceled_nor_retried_nor_submitted_twice(tritonq, tmp_path):
    command = f"submit double in.txt --idempotency-key {tmp_path.name} -p widen=2"
    job_id = tritonq(command, txt="1\n").out
    assert tritonq(f"result {job_id}").records[0]["outputs"] == {"Y": [2, 2]}
    assert [tritonq(f"{each} {job_id}").code for each in ("cancel", "retry", "status --wait")] == [1, 1, 0]
    assert (tritonq(command).out, tritonq(command, txt="2\n").code) == (job_id, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("double missing.csv", "cannot read missing.csv: No such file"),
        ("double in.jsonl -o out.xlsx", "end its name in .npy"),
        ("double in.jsonl -o nowhere/out.npy", "missing or read-only"),
        ("double in.jsonl -o ./in.jsonl", "overwrite the input"),
        ("text in.jsonl -o out.npy", "choose one with --only"),
        ("counter in.jsonl -o out.npy", "streams responses"),
        ("double in.jsonl --timeout 1", "--deadline"),
        ("double in.jsonl -p widen", "NAME=VALUE"),
        ("double in.jsonl --delimiter ab", "one character"),
        ("double in.jsonl", "row 1 is line 3"),
    ],
)
def test_bad_input_is_refused_before_a_job_is_made(tritonq, arguments, message):
    ran = tritonq(f"submit {arguments}", jsonl="[1]\n\n[[1], [2, 3]]\n")
    assert (ran.code, ran.out) == (2, "") and message in ran.err and "submitted" not in ran.err


def test_lines_too_irregular_to_keep_still_reach_the_output(tritonq, monkeypatch):
    monkeypatch.setenv("TRITONQ_MAX_METADATA_BYTES", "40")
    ran = tritonq("submit double in.txt -o -", txt="1\n2\n\n3\n\n\n4\n")
    assert [each["line"] for each in ran.records] == [1, 2, 4, 7] and "too irregular" in ran.err


def test_no_text_steers_the_terminal(tritonq, no_worker):
    job = no_worker.client().submit("[red]double", [[1.0]], metadata={"note": "\x1b[2J\x9b"})
    assert "[red]double" in tritonq("jobs").out
    shown = (
        tritonq(f"status {job.id}").out + tritonq("status '\x1b[2J'").err + tritonq("submit m '\x1b.txt'").err
    )
    assert "note" in shown and shown.replace("\n", "").isprintable()


def test_standard_input_and_output_are_pipes(tritonq):
    command = [*TRITONQ, "submit", "double", "-", "--format", "txt", "-o", "-"]
    ran = subprocess.run(command, input=b"1 2\n", capture_output=True, check=True)
    assert json.loads(ran.stdout) == {"row": 0, "line": 1, "outputs": {"Y": [2, 4]}}


def test_ctrl_c_at_the_progress_bar_leaves_the_job_and_says_how_to_get_back(tritonq, no_worker):
    Path("in.txt").write_text("a\nb\n")
    screen, terminal = pty.openpty()
    no_worker.callback(os.close, screen)
    process = no_worker.enter_context(
        subprocess.Popen(
            [*TRITONQ, "submit", "words", "in.txt", "-o", "my out.npy"],
            stderr=terminal,
            env=os.environ | {"TERM": "xterm"},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    )
    no_worker.callback(process.kill)
    os.close(terminal)

    def read_until(text):
        shown = b""
        while text not in shown:
            shown += os.read(screen, 4096)
        return shown.decode(errors="replace")

    read_until(b"0/2")
    process.send_signal(signal.SIGINT)
    (job,) = no_worker.client().jobs()
    assert f"tritonq result {job.id} -o 'my out.npy'" in read_until(b"tritonq cancel")
    assert (process.wait(), no_worker.client().job(job.id).status().state) == (130, "queued")


def test_a_shared_input_needs_no_column_and_an_output_gives_its_top_classes(tritonq):
    ran = tritonq(
        "submit text in.txt --shared TIMES=2 --shared END=07 --class-count LENGTH=1 -o -", txt="ab\n"
    )
    assert ran.records[0]["outputs"] == {"REPEATED": ["abab07"], "LENGTH": ["2:0"], "LONGEST": [2]}
    for option, words in [
        ("--shared TIMES", "INPUT=VALUE"),
        ("--shared TIMES=two", "must be a number"),
        ("--shared TIME=2", "did you mean 'TIMES'"),
        ("--class-count 5", "OUTPUT=N"),
    ]:
        ran = tritonq(f"submit text in.txt {option}")
        assert (ran.code, words in ran.err) == (2, True)
