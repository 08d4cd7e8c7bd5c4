"""A test in the worker's place, for what depends on the order of a claim, a commit and a read."""

import json

from tritonq.core.codec import Piece
from tritonq.core.record import JobSpan, Pin
from tritonq.store.leases import EncodedPiece, Lease, renew
from tritonq.store.payloads import RedisPayloads


def next_message(site):
    """The ids of the next task and of its message."""
    _, text = site.raw().brpop([site.key("celery:default"), site.key("celery:default:6")], 1)
    message = json.loads(text)
    return json.loads(message["body"])[0][0], message["headers"]["id"]


def claim(site, client, seconds=60, of=None):
    """The lease on the next task, which must have rows to run: of the job `of`, if that is given."""
    task, message = next_message(site)
    lease = Lease(client._service.redis, RedisPayloads(client._service.redis), task, seconds)
    pending = lease.claim(message).pending
    assert pending
    assert of is None or pending[0].record.id == of.id
    lease.pin = Pin("1", False)
    return lease


def ended_jobs(lease, jobs=()):
    """Renews the lease of a task that has sent these jobs, in their first run."""
    renewal = lease.renewal(1)
    renewal.sent = {job.id: 1 for job in jobs}
    return renew(lease._redis, [renewal])[0]


def answer(job, y, start=0, run=1, **flags):
    return EncodedPiece(JobSpan(job.id, run, start, start + len(y)), Piece({"Y": y}).encode(), (), **flags)
