"""A test in the worker's place, for what depends on the order of a claim, a commit and a read."""

import json
from collections import Counter

from tests.rows import numbered
from tritonq.core.codec import Piece
from tritonq.core.record import JobSpan, Pin
from tritonq.store import catalog
from tritonq.store.leases import ClaimHints, ClaimRefused, EncodedPiece, Lease, TaskOutcome, renew
from tritonq.store.payloads import RedisPayloads

_PRIORITIES = ("", ":3", ":6", ":9")


def next_message(site):
    """The ids of the next task and of its message."""
    _, text = site.raw().brpop([site.key(f"celery:default{priority}") for priority in _PRIORITIES], 1)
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


class Scheduler:
    """Runs the tasks of the model `double` one at a time, as if it had 3 permits and batches of 64."""

    def __init__(self, site, **weights):
        self.site, self.client, self.raw = site, site.client(), site.raw()
        self.redis, self._weights = self.client._service.redis, weights
        entry = catalog.CatalogEntry("default", 3, 3, max_batch_size=64, chunk_rows=64)
        catalog.publish(self.redis, "", {"double": entry}, [], [], {})

    def submit(self, tenant, jobs, rows=1, **options):
        return self.client.submit_many("double", [numbered(rows)] * jobs, tenant=tenant, **options)

    def has_message(self):
        return self.raw.exists(*(self.site.key(f"celery:default{each}") for each in _PRIORITIES))

    def claim(self):
        """The next lease that is granted, with its claim, or None if no message is left."""
        catalog.set_weights(self.redis, self._weights)
        while self.has_message():
            task, message = next_message(self.site)
            lease = Lease(self.redis, RedisPayloads(self.redis), task, 60)
            lease.pin = Pin("1", False)
            try:
                return lease, lease.claim(message, ClaimHints(shares_requests=True))
            except ClaimRefused:
                continue
        return None

    def finish(self, lease, claim):
        """Commits up to 256 rows of each of the task's jobs, and returns the rows by tenant."""
        pieces, served = [], Counter()
        for work in claim.pending:
            start, stop = work.spans[0]
            rows = min(stop - start, 256)
            pieces.append(answer(work.record, numbered(rows), start, work.record.run))
            served[work.record.tenant] += rows
        lease.commit(pieces, 0)
        slice_rows = 256 if claim.is_slice else None
        lease.finish(TaskOutcome(True, counts={"chunk_rows": served.total()}, slice_rows=slice_rows))
        return served

    def turns(self, count=None):
        """Runs this many tasks, or all, and returns each one's rows by tenant."""
        turns = []
        while len(turns) != count and (claimed := self.claim()):
            turns.append(self.finish(*claimed))
        return turns
