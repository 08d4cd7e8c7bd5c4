"""A test in the worker's place, for what depends on the order of a claim, a commit and a read."""

import json

from tritonq.core.codec import Piece
from tritonq.store.leases import Finished, Lease, Member, Pin


def next_message(site):
    """The ids of the next task and of its message."""
    _, text = site.raw().brpop([site.key("celery:default"), site.key("celery:default:6")], 1)
    message = json.loads(text)
    return json.loads(message["body"])[0][0], message["headers"]["id"]


def claim(site, client, seconds=60, of=None):
    """The lease on the next task, which must owe something: to the job `of`, if that is given."""
    task, message = next_message(site)
    lease = Lease(client._service.redis, task, seconds)
    owed = lease.claim(message)[1]
    assert owed
    assert of is None or owed[0].record["id"] == of.id
    lease.pin = Pin("1", False)
    return lease


def answer(job, y, start=0, run=1, **flags):
    return Finished(Member(job.id, run, start, start + len(y)), Piece({"Y": y}).encode(), (), **flags)
