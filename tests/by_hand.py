"""A test in the worker's place, for what depends on the order of a claim, a commit and a read."""

import json

from tritonq._format import Piece
from tritonq._store.tasks import Finished, Lease, Member, Pin


def next_message(site):
    """The ids of the next task and of its message."""
    _, text = site.raw().brpop([site.key("celery:default"), site.key("celery:default:6")], 1)
    message = json.loads(text)
    return json.loads(message["body"])[0][0], message["headers"]["id"]


def claim(site, client, seconds=60):
    task, message = next_message(site)
    lease = Lease(client._core.redis, task, seconds)
    assert lease.claim(message)[1]
    lease.pin = Pin("1", False)
    return lease


def answer(job, y, start=0, run=1, **flags):
    return Finished(Member(job.id, run, start, start + len(y)), Piece({"Y": y}).encode(), (), **flags)
