"""The options `shared` and `class_count` over HTTP."""

from tests.gateway.wire import fetch, refusal, request, submit, tensor

TEXTS = tensor(["a", "bc"], "TEXT", "BYTES")


def test_both_are_options_of_a_job(http):
    options = {"shared": {"TIMES": 2, "END": {"b64": "/w=="}}, "class_count": {"LENGTH": 1}}
    outputs = {
        each["name"]: each["array"]
        for each in fetch(http, submit(http, "text", TEXTS, **options), True)["outputs"]
    }
    assert outputs["REPEATED"].tolist() == [[b"aa\xff"], [b"bcbc\xff"]]
    assert outputs["LENGTH"].tolist() == [[b"1:0"], [b"2:0"]]


def test_bad_ones_are_refused(http):
    by_protocol = {"outputs": [{"name": "LENGTH", "parameters": {"classification": 2}}]}
    for body in (
        request(TEXTS, shared={"END": {"b64": "?"}}),
        request(TEXTS, shared="END"),
        request(TEXTS, class_count={"LENGTH": 1}) | by_protocol,
    ):
        assert refusal(http.post("/v2/models/text/jobs", json=body)) == (400, "invalid_input")
