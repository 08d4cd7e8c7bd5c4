"""The examples, and the gateway inside another app."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from tests.gateway.wire import KEYS, bearer, fetch, refusal, request
from tests.waiting import eventually
from tritonq.gateway import create_app

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_curl_script(gateway):
    env = os.environ | {"GATEWAY": gateway.url, "TOKEN": KEYS["web"], "no_proxy": "127.0.0.1"}
    ran = subprocess.run([EXAMPLES / "curl.sh"], env=env, capture_output=True, text=True, timeout=60)
    assert ran.returncode == 0, ran.stderr
    assert "event: end" in ran.stderr
    assert json.loads(ran.stdout)["outputs"][0]["data"] == [2, 4, 6, 8, 10, 12, 14, 16]


def test_the_fastapi_backend(shared, monkeypatch):
    for name, value in shared.env().items():
        monkeypatch.setenv(name, value)
    backend = TestClient(runpy.run_path(str(EXAMPLES / "fastapi_backend.py"))["app"])
    job_id = backend.post("/doublings", json=[[1, 2], [3, 4]]).json()["id"]
    assert eventually(lambda: backend.get(f"/doublings/{job_id}").json().get("rows")) == [[2, 4], [6, 8]]
    assert backend.post("/doublings", json=[]).status_code == 422
    assert backend.get("/doublings/unknown").status_code == 404


def test_the_gateway_works_mounted_with_no_lifespan(shared):
    host = FastAPI()
    host.mount("/ml", create_app(shared.async_client(), keys={"web": KEYS["web"]}))
    http = TestClient(host, headers=bearer("web"))
    job = http.post("/ml/v2/models/double/jobs", json=request()).headers["Location"]
    assert job.startswith("/ml/v2/jobs/")
    assert fetch(http, job)["outputs"][0]["data"] == [2, 4]
    assert http.get("/ml/openapi.json").json()["servers"] == [{"url": "/ml"}]
    assert refusal(http.put(job)) == (405, "method_not_allowed")
    assert refusal(TestClient(host).get(job)) == (401, "unauthorized")


def test_the_settings_and_the_transcoder_do_not_import_fastapi():
    code = "import sys, tritonq.gateway.settings, tritonq.gateway.transcode; print(*sys.modules)"
    assert not {"fastapi", "starlette"} & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


@pytest.mark.parametrize("missing", ["fastapi", "uvicorn"])
def test_the_command_names_the_extra_that_it_lacks(missing):
    code = f"import sys; sys.modules[{missing!r}] = None; from tritonq.cli import main; main()"
    ran = subprocess.run([sys.executable, "-c", code, "gateway"], capture_output=True, text=True, timeout=60)
    assert (ran.returncode, "tritonq[gateway]" in ran.stderr) == (1, True)
