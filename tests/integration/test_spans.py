"""The scripts and the worker each work out which rows are still pending, and must agree."""

import json
from importlib.resources import files

import redis
from hypothesis import given
from hypothesis import strategies as st

from tritonq.store.leases import _gaps

SCRIPT = (
    "local spans = (function()\n"
    + (files("tritonq.store") / "lua/include/spans.lua").read_text()
    + """end)()
local done = {}
for _, span in ipairs(cjson.decode(ARGV[1])) do done = spans.add(done, span[1], span[2]) end
return {done, spans.gaps(done, tonumber(ARGV[2]), tonumber(ARGV[3]))}
"""
)
SPANS = st.lists(st.integers(0, 30), min_size=2, max_size=2, unique=True).map(sorted)


def positions(spans):
    return [position for span in spans for position in range(*span)]


@given(committed=st.lists(SPANS, max_size=5), span=SPANS)
def test_what_is_pending_is_what_is_not_committed(redis_server, committed, span):
    with redis.Redis.from_url(redis_server.url) as raw:
        done, gaps = raw.eval(SCRIPT, 0, json.dumps(committed), *span)
    assert positions(done) == sorted(set(positions(committed)))
    assert positions(gaps) == sorted(set(range(*span)) - set(positions(committed)))
    assert [list(gap) for gap in _gaps(done, *span)] == gaps
