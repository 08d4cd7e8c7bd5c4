"""When a task's answers are due to be committed, on a clock that the test moves."""

from types import SimpleNamespace

import numpy as np

from tritonq.core.record import JobRecord
from tritonq_workers.execution.result_buffer import ResultBuffer
from tritonq_workers.planning.chunks import Chunk, ChunkKind, ClaimedJob, Segment


def test_answers_are_held_for_a_moment_or_until_they_are_many():
    time = SimpleNamespace(now=0.0)
    job = ClaimedJob(JobRecord(rows=100), [(0, 100)], deadline=60, clock=lambda: time.now)

    def buffer_with(size):
        buffer, segment = ResultBuffer(None, [job], job.clock), Segment(job, 0, 1, {})
        assert (buffer.seconds_until_due(), buffer.overdue) == (None, False)
        call = SimpleNamespace(chunk=Chunk(ChunkKind.BATCH, [segment]), whole=False, sent_at=0, heard_at=0)
        call.as_sent = call
        buffer.add(call, [(segment, {"Y": np.zeros((1, size), np.uint8)})])
        return buffer

    few, many = buffer_with(10), buffer_with(4 << 20)
    assert (few.seconds_until_due(), few.overdue, many.overdue) == (0.05, False, True)
    time.now = 0.05
    assert (few.seconds_until_due(), few.overdue, job.wanted) == (0, True, True)
    time.now = 60
    assert not job.wanted
