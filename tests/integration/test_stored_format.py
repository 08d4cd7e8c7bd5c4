"""Jobs as format 1 stored them must open, and run to their end, in every release.

The samples hold finished, half-done and queued jobs of each kind. They are never written again.
"""

import base64
import json
import re
import time
from pathlib import Path

import numpy as np
import pytest

from tests.rows import assert_doubled, numbered
from tritonq import JobCanceled

TEXTS = [b"ccc", b"a", b"dddd", b"bb"] * 4


def restore(site, file):
    """Puts the sample in place as if it had been stored just now."""
    sample = json.loads(Path(__file__).with_name(file).read_text())
    site.namespace = sample["namespace"]
    raw, key, shift = site.raw(), site.key, round(time.time() * 1000) - sample["stored_at"]
    for name, (kind, value) in sample["keys"].items():
        if kind == "json":
            raw.set(
                key(name), json.dumps(value | {k: v + shift for k, v in value.items() if k.endswith("_at")})
            )
        elif kind == "lines":
            raw.set(key(name), re.sub(r'(?<=_at":)\d+', lambda at: str(int(at[0]) + shift), value))
        elif kind == "binary":
            raw.set(key(name), base64.b64decode(value))
        elif kind == "zset":
            raw.zadd(key(name), {member: score and score + shift for member, score in value.items()})
        elif kind == "hash":
            raw.hset(key(name), mapping={field: base64.b64decode(data) for field, data in value.items()})
        else:
            {"string": raw.set, "list": raw.rpush, "set": raw.sadd}[kind](key(name), *value)


def test_format_1_opens_whole(site):
    restore(site, "format_1.json")
    client = site.client()
    jobs = {status.metadata["name"]: client.job(status.id) for status in client.jobs()}

    typed = jobs["typed"].result()
    assert typed["OUT_BF16"].astype(float).tolist() == [[1.5], [-2.0]]
    assert typed["OUT_BYTES"].tolist() == [[b"nul\0"], ["é".encode()]]
    assert [row.tolist() for row in typed["OUT_INT64"]] == [[2**63 - 1], [1, 2]]
    skipped = jobs["skipped"].result()
    np.testing.assert_array_equal(skipped["Y"], [[2], [np.nan]])
    assert skipped.errors == {1: "a row is out of range"}
    assert [len(row) for row in jobs["decoupled"].result().responses] == [2, 0]
    assert (
        client.submit("double", [[1.0], [-2.0]], on_row_error="skip", idempotency_key="k").id
        == jobs["skipped"].id
    )
    with pytest.raises(JobCanceled):
        jobs["half done"].result()
    assert np.flatnonzero(jobs["half done"].result(partial=True).valid).tolist() == [1, 5, 9, 13]

    jobs["half done"].retry()
    site.worker()
    assert jobs["half done"].result(30)["REPEATED"].ravel().tolist() == TEXTS
    assert jobs["queued"].result(30)["Y"].tolist() == [[42]]
    assert jobs["sequences"].result(30)["Y"].ravel().tolist() == [1, 10, 3, 30]


def test_format_1s_small_jobs_open_whole(site):
    restore(site, "format_1_small_jobs.json")
    client = site.client()
    listed = client.jobs()[::-1]
    assert [status.state for status in listed] == ["succeeded", "succeeded", "queued", "queued"]
    site.worker()
    for status, result in zip(listed, client.results(listed, 30), strict=True):
        assert_doubled(result, numbered(1, status.metadata["n"]))
