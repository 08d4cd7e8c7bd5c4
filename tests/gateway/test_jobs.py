"""A job's life over HTTP."""

import secrets

import httpx
import pytest

from tests.gateway.wire import WAIT, bearer, events, fetch, refusal, request, submit, tensor
from tests.models import REJECTS


def counts(*values):
    return tensor([[value] for value in values], "COUNT", "INT32")


def test_a_job_is_accepted_followed_and_fetched(http, client):
    body = request(tensor([[1, 2], [3, 4]]), metadata={"photo": 2**70}, priority="low")
    accepted = http.post("/v2/models/double/jobs", json=body)
    assert accepted.status_code == 202
    job = accepted.headers["Location"]
    assert job == f"/v2/jobs/{accepted.json()['id']}"

    polled = http.get(job, headers={"Prefer": "respond-async, wait=600"})
    assert polled.headers["Preference-Applied"] == "wait=60"
    status = polled.json()
    assert (status["state"], status["rows_done"], status["priority"]) == ("succeeded", 2, "low")
    assert status["metadata"] == {"photo": 2**70}

    result = http.get(f"{job}/result").json()
    assert (result["id"], result["model_name"], result["model_version"]) == (status["id"], "double", "1")
    assert result["outputs"] == [{"name": "Y", "datatype": "FP32", "shape": [2, 2], "data": [2, 4, 6, 8]}]
    assert client.job(status["id"]).result()["Y"].tolist() == [[2, 4], [6, 8]]


def test_a_submit_can_wait_and_name_a_version(http):
    assert (
        http.post("/v2/models/double/versions/1/jobs", json=request(), headers=WAIT).json()["state"]
        == "succeeded"
    )
    missing = http.post("/v2/models/double/versions/7/jobs", json=request(), headers=WAIT)
    assert (missing.status_code, missing.json()["error"]["code"]) == (202, "model_not_found")


def test_a_job_with_no_result_is_a_409_that_says_why(http):
    job = submit(http, "puppet", parameters={"sleep": 60})
    assert http.get(job, headers={"Prefer": "wait=0.05"}).json()["state"] in ("queued", "running")
    unfinished = http.get(f"{job}/result")
    assert (refusal(unfinished), unfinished.headers["Retry-After"]) == ((409, "not_finished"), "1")

    assert http.post(f"{job}/cancel").json()["state"] == "canceled"
    assert refusal(http.get(f"{job}/result")) == (409, "canceled")
    assert http.delete(job).status_code == 204
    assert refusal(http.get(job)) == (404, "job_not_found")


def test_a_failed_job_can_be_retried(http, hold):
    job = submit(http, "puppet", parameters={"fail_while": str(hold)})
    assert refusal(http.get(f"{job}/result", headers=WAIT)) == (409, "model_error")
    hold.unlink()
    assert http.post(f"{job}/retry").json()["run"] == 2
    assert fetch(http, job)["outputs"][0]["data"] == [2, 4]


@pytest.mark.parametrize(
    ("model", "given", "options", "code"),
    [
        ("dobule", tensor([[1]]), {}, "model_not_found"),
        ("double", tensor([[1]], "Z"), {}, "invalid_input"),
        ("puppet", tensor([[1]]), {"deadline": 0.001, "parameters": {"sleep": 0.2}}, "deadline_exceeded"),
    ],
)
def test_a_failed_jobs_result_is_a_409_with_its_code(http, model, given, options, code):
    job = submit(http, model, given, **options)
    assert refusal(http.get(f"{job}/result", headers=WAIT)) == (409, code)


def test_an_idempotency_key_belongs_to_one_request_of_one_api_key(http):
    key = {"Idempotency-Key": secrets.token_hex()}

    def post(body, name="web"):
        return http.post("/v2/models/double/jobs", json=body, headers=key | bearer(name))

    first = post(request()).json()["id"]
    assert post(request()).json()["id"] == first
    conflict = post(request(tensor([[5]])))
    assert (refusal(conflict), conflict.json()["job_id"]) == ((422, "idempotency_conflict"), first)
    assert post(request(tensor([[5]])), "batch").json()["id"] != first


def test_a_key_sees_only_its_own_jobs(http, client):
    mine, pythons = submit(http, "double"), f"/v2/jobs/{client.submit('double', [[1.0]]).id}"
    for job, name in [(mine, "batch"), (pythons, "web")]:
        for method, end in [
            ("GET", ""),
            ("GET", "/result"),
            ("GET", "/events"),
            ("POST", "/cancel"),
            ("POST", "/retry"),
            ("DELETE", ""),
        ]:
            assert refusal(http.request(method, job + end, headers=bearer(name))) == (404, "job_not_found")
        assert job[-32:] not in http.get("/v2/jobs", headers=bearer(name)).text
    assert http.get(mine, headers=WAIT).json()["state"] == "succeeded"


@pytest.mark.parametrize(
    "value", [None, "Bearer", "Bearer wrong", "Basic web-0123456789abcdef", b"Bearer \xe9"]
)
def test_every_route_but_health_needs_a_key(gateway, http, value):
    paths = http.get("/openapi.json").json()["paths"]
    with httpx.Client(headers={"Authorization": value} if value else {}, trust_env=False) as stranger:
        for path, method in [(each, method) for each in paths for method in paths[each]]:
            response = stranger.request(method, gateway.url + path.format(model="double", version=1, id="a"))
            if path.startswith("/v2/health/"):
                assert response.status_code != 401
            else:
                assert refusal(response) == (401, "unauthorized")
                assert response.headers["WWW-Authenticate"] == "Bearer"


def test_the_list_is_paged_and_filtered(http):
    model = f"missing-{secrets.token_hex(4)}"
    ids = [http.post(f"/v2/models/{model}/jobs", json=request(), headers=WAIT).json()["id"] for _ in range(4)]
    submit(http, "double")

    def page(**query):
        found = http.get("/v2/jobs", params={"model": model, **query}).json()
        return [job["id"] for job in found["jobs"]], found["next"]

    assert page(limit=2) == ([ids[3], ids[2]], ids[2])
    assert page(limit=2, after=ids[2]) == ([ids[1], ids[0]], None)
    assert page(state="failed") == (ids[::-1], None)
    assert page(state="succeeded") == ([], None)


def test_events_tell_progress_and_then_the_end(http):
    job = submit(http, "puppet", tensor([[1]] * 20))
    with http.stream("GET", f"{job}/events") as response:
        assert response.headers["Content-Type"].startswith("text/event-stream")
        *before, (kind, last_id, status) = events(response)
    assert {kind for kind, _, _ in before} <= {"progress"}
    assert (kind, status["state"], status["rows_done"]) == ("end", "succeeded", 20)
    assert http.get(f"{job}/events", headers={"Last-Event-ID": last_id}).status_code == 204


def test_events_carry_responses_while_the_model_runs_and_resume(http, hold):
    job = submit(http, "counter", counts(3), parameters={"hold_while": str(hold)})
    with http.stream("GET", f"{job}/events") as response:
        _, seen, first = next(event for event in events(response) if event[0] == "response")
    assert (first["row"], first["final"], first["outputs"][0]["data"]) == (0, False, [0])

    with http.stream("GET", f"{job}/events", headers={"Last-Event-ID": seen}) as response:
        stream = events(response)
        kind, _, status = next(stream)
        assert (kind, status["state"]) == ("progress", "running")
        hold.unlink()
        rest = list(stream)
    responses = [data for kind, _, data in rest if kind == "response"]
    assert [output["data"] for each in responses for output in each["outputs"]] == [[1], [2]]
    assert responses[-1]["final"]
    assert rest[-1][0] == "end"
    assert refusal(http.get(f"{job}/events", headers={"Last-Event-ID": "99"})) == (400, "invalid_input")


def test_events_say_when_their_job_is_deleted(http):
    job = submit(http, "puppet", parameters={"sleep": 60})
    with http.stream("GET", f"{job}/events") as response:
        http.delete(job)
        *_, (kind, _, data) = events(response)
    assert (kind, data["code"]) == ("error", "job_not_found")


@pytest.mark.parametrize("binary", [False, True])
def test_a_decoupled_result_lists_each_rows_responses(http, binary):
    job = submit(http, "counter", counts(2, 0, -1, 3), on_row_error="skip")

    def tokens(result, row):
        return [each["outputs"][0]["array"].item() for each in result["responses"] if each["row"] == row]

    result = fetch(http, job, binary)
    assert [tokens(result, row) for row in (0, 1, 3)] == [[0, 1], [], [0, 1, 2]]
    assert [each["row"] for each in result["row_errors"]] == [2]
    assert {each["row"] for each in fetch(http, job, binary, start=3)["responses"]} == {3}


@pytest.mark.parametrize("binary", [False, True])
def test_skipped_rows_have_fillers_and_errors(http, binary):
    job = submit(http, "puppet", tensor([[1, 2], [REJECTS, 0], [3, 4]]), on_row_error="skip")
    result = fetch(http, job, binary)
    assert str(result["outputs"][0]["array"].tolist()) == "[[2.0, 4.0], [nan, nan], [6.0, 8.0]]"
    ((row, error),) = [(each["row"], each["error"]) for each in result["row_errors"]]
    assert (row, "out of range" in error) == (1, True)
    assert "row_errors" not in fetch(http, job, binary, start=2)


def test_a_partial_result_has_the_rows_that_a_failed_job_finished(http):
    job = submit(http, "puppet", tensor([[row] for row in range(40)] + [[REJECTS]]))
    status = http.get(job, headers=WAIT).json()
    result = fetch(http, job, partial="true")
    missing = {row for start, stop in result["missing_rows"] for row in range(start, stop)}
    assert result["parameters"]["state"] == "failed"
    assert 40 in missing
    assert 0 < 41 - len(missing) == status["rows_done"]
    assert result["outputs"][0]["data"] == ["NaN" if row in missing else 2 * row for row in range(41)]


def test_sequences_are_labelled_rows_of_one_job(http):
    steps = tensor([[1], [10], [2], [20], [3]], datatype="INT32")
    job = submit(http, "running_sum", steps, sequence_ids=["a", "b", "a", "b", "a"])
    assert fetch(http, job)["outputs"][0]["data"] == [1, 10, 3, 30, 6]
    assert fetch(http, job, start=1, stop=4)["outputs"][0]["data"] == [10, 3, 30]


def test_lost_output_is_an_error_before_the_first_byte(http, shared):
    job = submit(http, "double")
    fetch(http, job)
    assert shared.raw().delete(shared.key(f"result:{job[-32:]}")) == 1
    assert refusal(http.get(f"{job}/result")) == (409, "data_lost")


def test_metadata_may_nest_as_deep_as_a_request_may(http):
    metadata = {}
    for _ in range(195):
        metadata = {"in": metadata}
    assert http.get(submit(http, "double", metadata=metadata)).json()["metadata"] == metadata
