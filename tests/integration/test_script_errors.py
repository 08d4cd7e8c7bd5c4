"""An error in a Lua script is reported as a bug, with its place. A key of the wrong type provokes one."""

import re
from importlib.resources import files

import pytest

from tests.rows import assert_doubled, numbered
from tritonq import StoreUnavailable, TritonqError


def line_named_in(message):
    file, number = re.search(r"at (\w+/\w+\.lua):(\d+) ", message).groups()
    return file, (files("tritonq.store") / "lua" / file).read_text().splitlines()[int(number) - 1]


def test_a_client_is_told_the_file_and_line(site):
    site.raw().set(site.key("deadlines"), "not a sorted set")
    with pytest.raises(TritonqError, match=r"WRONGTYPE.*bug in tritonq") as raised:
        site.client().submit("double", numbered(1))
    assert not isinstance(raised.value, StoreUnavailable)
    file, line = line_named_in(str(raised.value))
    assert (file, "'ZADD'" in line) == ("include/states.lua", True)


def test_a_job_fails_with_the_error_and_its_worker_goes_on(site):
    client = site.client()
    job = client.submit("double", numbered(300))
    site.raw().set(site.key(f"output:{job.id}"), "not a hash")
    site.worker(lease_seconds=3600)
    error = job.wait(30).error
    file, line = line_named_in(error.message)
    assert (error.code, file, "'HSET'" in line) == ("internal_error", "tasks/commit.lua", True)
    assert_doubled(client.infer("double", numbered(300), timeout=30), numbered(300))


def test_an_error_in_the_claim_ends_the_job_too(site):
    job, raw = site.client().submit("double", numbered(1)), site.raw()
    (task,) = raw.keys(site.key("task:*"))
    raw.set(task, raw.get(task).replace(b'"request":"{}"', b'"request":"{"'))
    site.worker(lease_seconds=3600)
    error = job.wait(30).error
    assert (error.code, line_named_in(error.message)[0]) == ("internal_error", "tasks/claim.lua")
