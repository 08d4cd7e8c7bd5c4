"""examples/django_project, run as its README says: Django's server, and a Celery worker of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.models import REJECTS
from tests.waiting import eventually
from tritonq_workers.devstack.ports import accepts, free_port
from tritonq_workers.devstack.redis import RedisServer

EXAMPLE = Path(__file__).parents[2] / "examples/django_project"


def test_the_view_submits_and_the_projects_own_task_saves_the_result(site, tmp_path):
    project, port = shutil.copytree(EXAMPLE, tmp_path / "project"), free_port()
    (broker,) = site.start(RedisServer(tmp_path / "broker"))
    where = {"cwd": project, "env": os.environ | site.env() | {"CELERY_BROKER_URL": broker.url}}
    for command in (
        f"manage.py runserver --noreload 127.0.0.1:{port}",
        "-m celery -A mysite worker --pool=solo --without-mingle --without-gossip",
    ):
        process = site.enter_context(subprocess.Popen([sys.executable, *command.split()], **where))
        site.callback(process.kill)
    subprocess.run([sys.executable, "manage.py", "migrate", "--run-syncdb"], check=True, **where)
    site.worker(on_done_broker_url=broker.url)
    eventually(lambda: accepts("127.0.0.1", port))

    def ask(path, body=None):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/readings{path}", body) as response:
            return json.load(response)

    good, bad = (ask("", json.dumps(rows).encode())["id"] for rows in ([[1, 2], [3, 4]], [[REJECTS]]))
    assert eventually(lambda: ask(f"/{good}")["doubled"]) == [[2, 4], [6, 8]]
    assert "a row is out of range" in eventually(lambda: ask(f"/{bad}")["error"])
    with pytest.raises(HTTPError, match="400"):
        ask("", b"[]")
