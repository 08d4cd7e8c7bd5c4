"""The one loop in which callers wait for jobs, and read their output as it comes."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from msgspec import Struct

from tritonq.client.steps import Pause, Waits
from tritonq.core.cursor import Cursor
from tritonq.core.errors import JobFailed, TritonqError
from tritonq.core.record import Pin, Snapshot
from tritonq.store.connection import Outage
from tritonq.store.events import Events, Watch
from tritonq.store.objects.storage import StorageDown
from tritonq.store.reads import MISSING, JobReads, ReadMode

_REREAD_SECONDS = 2.0
_REREADS_PER_SECOND = 25
"""For all the waiters of a process together, so that thousands of idle ones cost little."""
OUTAGE_SECONDS = 0.5
"""The pause between reads in an outage. With less time left than that, a caller reads only once more."""


class FollowedJob(Struct):
    id: str
    cursor: int
    snapshot: Snapshot | None = None
    error: TritonqError | None = None
    """Why the job cannot be read any further. A caller sets it to stop following the job."""
    lost_item: bool = False
    """The last read could not get the item at `cursor`, so the next one tries once more."""
    pin: Pin | None = None
    stamp: str = ""
    """The pin of the output read so far, and the stamp of its last response."""

    def is_contradicted_by(self, snapshot: Snapshot) -> bool:
        """Whether Redis has lost output that was read, so that what follows would not continue it."""
        record = snapshot.record
        if self.stamp and (record.responses or record.committed) and snapshot.stamp_before != self.stamp:
            return True
        return self.pin is not None and record.pin not in (None, self.pin)

    @property
    def is_behind(self) -> bool:
        return not self.error and (not self.snapshot or self.snapshot.has_more)

    @property
    def is_finished(self) -> bool:
        return bool(self.error) or (not self.is_behind and self.latest().record.ended)

    def latest(self) -> Snapshot:
        if self.error or not self.snapshot:
            raise self.error or AssertionError("the job has not been read")
        return self.snapshot


class Feed:
    """Reads jobs whenever they change, until each has ended and been read in full, or the time is up."""

    def __init__(
        self, store: JobReads, events: Events, cursors: Mapping[str, int], mode: ReadMode, give_up_at: float
    ) -> None:
        self.timed_out = False
        """The latest read began after the time was up."""
        self._store, self._events, self._mode, self._give_up_at = store, events, mode, give_up_at
        self._jobs = self._to_read = [FollowedJob(job_id, cursor) for job_id, cursor in cursors.items()]
        self._reread_at = time.monotonic() + _REREAD_SECONDS
        self._watch = Watch(events, cursors)

    def resume(self, cursor: Cursor) -> FollowedJob:
        """For a feed of one job: moves it to a caller's cursor, before the first read. Returns the job."""
        (job,) = self._jobs
        job.cursor, job.stamp = cursor
        return job

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._watch.close()

    def read(self) -> Waits[list[FollowedJob]]:
        """Returns the jobs that were read next, or an empty list at the end."""
        self._jobs = [job for job in self._jobs if not job.is_finished]
        self._to_read = [job for job in self._to_read if not job.error]
        if self.timed_out and not self._to_read:
            # A slow caller may have spent long on the last items, and the job may have ended meanwhile.
            self._to_read = [job for job in self._jobs if job.latest().items]
        if not self._to_read and (self.timed_out or not self._jobs):
            return []
        full_read = False
        while not self._to_read:
            yield Pause(self._watch, min(self._time_left(), self._until_reread()))
            changed = self._watch.take_changes()
            full_read = not changed or time.monotonic() >= self._reread_at or self._time_left() <= 0
            self._to_read = self._jobs if full_read else [job for job in self._jobs if job.id in changed]
        if full_read:
            self._reread_at = time.monotonic() + _REREAD_SECONDS
        if not self.timed_out and self._time_left() <= 0:
            self.timed_out, self._to_read = True, self._jobs
        found = yield from self._retry_through_outage(full_read or self.timed_out)
        read = [self._advance(job, found[job.id]) for job in self._to_read if job.id in found]
        self._to_read = [job for job in self._to_read if job.id not in found or job.is_behind]
        return read

    def read_one(self) -> Waits[Snapshot | None]:
        """For a feed of one job: returns its next snapshot, or None at the end. Raises its read errors."""
        jobs = yield from self.read()
        return jobs[0].latest() if jobs else None

    def yield_thread(self) -> Pause:
        """Returns a pause of no length, which lets other callers use the thread."""
        return Pause(self._watch, 0)

    def _retry_through_outage(self, full_read: bool) -> Waits[dict[str, Snapshot | None]]:
        """If Redis has answered before, this waits for it to come back for as long as the caller waits."""
        if not self._store.redis.ever_reached:
            with suppress(StorageDown):
                return self._fetch(full_read, patience=None)
        while self._time_left() > OUTAGE_SECONDS:
            try:
                return self._fetch(full_read, patience=0)
            except Outage:
                self._watch.take_changes()
            yield Pause(self._watch, OUTAGE_SECONDS)
        return self._fetch(full_read, patience=0)

    def _fetch(self, full_read: bool, patience: float | None) -> dict[str, Snapshot | None]:
        """A full read skips the fast path, whose snapshots do not say why a job waits."""
        unread = [job.id for job in self._to_read if not (job.cursor or job.lost_item)]
        quick = unread and self._mode.pieces != "never" and not full_read
        found = self._store.read_small(unread, self._watch.inline_results, patience) if quick else {}
        cursors = {job.id: self._start_of_read(job) for job in self._to_read if job.id not in found}
        return found | self._store.read(cursors, self._mode, patience) if cursors else found

    def _start_of_read(self, job: FollowedJob) -> int:
        """After a failover or a retry, rows may be committed again in pieces that start elsewhere."""
        if job.lost_item and not job.latest().record.responses:
            return self._store.piece_start(job.id, job.cursor)
        return job.cursor

    def _advance(self, job: FollowedJob, found: Snapshot | None) -> FollowedJob:
        try:
            job.snapshot = snapshot = self._store.check(job.id, found)
        except TritonqError as error:
            job.error = error
            return job
        if job.is_contradicted_by(snapshot):
            job.error = _rewritten(job)
            return job
        if snapshot.cursor > job.cursor:
            job.pin, job.stamp = snapshot.record.pin, snapshot.stamp
        if job.lost_item:
            if snapshot.has_more and snapshot.cursor <= job.cursor:
                job.error = _data_lost(job, snapshot.loss or MISSING)
            snapshot.items = [
                item if item.start >= job.cursor else item.from_position(job.cursor)
                for item in snapshot.items
                if item.stop > job.cursor
            ]
        job.cursor, job.lost_item = max(job.cursor, snapshot.cursor), snapshot.loss is not None
        return job

    def _time_left(self) -> float:
        return self._give_up_at - time.monotonic()

    def _until_reread(self) -> float:
        """No event tells of a start or of why a job waits. With no worker, a read enforces its deadline."""
        to_deadline = min(job.latest().seconds_to_deadline for job in self._jobs)
        return min(to_deadline, max(_REREAD_SECONDS, self._events.waiters / _REREADS_PER_SECOND))


def _rewritten(job: FollowedJob) -> JobFailed:
    return JobFailed(
        f"job {job.id} does not have the output that was read so far (data_lost). Redis has lost it, or the "
        "cursor is another job's: read it again from the start",
        code="data_lost",
        job_id=job.id,
    )


def _data_lost(job: FollowedJob, why: str) -> JobFailed:
    care = "Redis evicts no keys"
    if job.latest().record.payload:
        care += ", that nothing else changes the payload store, and that all hosts see the same one"
    return JobFailed(
        f"job {job.id} lost its output at {job.cursor} (data_lost: {why}): submit it again, and see that "
        f"{care}",
        code="data_lost",
        job_id=job.id,
    )
