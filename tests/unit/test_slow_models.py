"""Which jobs fail with no search of their own, once a model has proved too slow."""

from tritonq.core.record import JobRecord
from tritonq_workers.execution.slow_models import SlowModels
from tritonq_workers.planning.chunks import ClaimedJob
from tritonq_workers.planning.spec import ModelSpec

SPEC = ModelSpec("m", "1", 8, {}, {})


def job(name="waiting", **fields):
    return ClaimedJob(JobRecord(id=name, **fields), (), 0, lambda: 0)


def test_three_slow_jobs_speak_for_waiting_jobs_with_the_same_options_and_no_good_row():
    models = SlowModels()
    for name in "aabc":
        assert not models.is_too_slow_for(SPEC, job())
        models.note_slow_row(SPEC, job(name), 100)
    assert models.is_too_slow_for(SPEC, job())
    for other in (job(queued_at=101), job(request="other"), job(known_good_row=0)):
        assert not models.is_too_slow_for(SPEC, other)


def test_slow_rows_say_nothing_about_a_model_that_has_answered():
    models = SlowModels()
    models.note_late_good_row(SPEC, 100)
    assert models.is_too_slow_for(SPEC, job(request="other"))
    models.note_answer(SPEC)
    for name in "abc":
        models.note_slow_row(SPEC, job(name), 100)
    assert not models.is_too_slow_for(SPEC, job())


def test_a_later_hanging_row_does_not_revive_old_evidence():
    models = SlowModels()
    models.note_late_good_row(SPEC, 100)
    models.note_slow_row(SPEC, job("hangs", queued_at=200), 300)
    assert not models.is_too_slow_for(SPEC, job(queued_at=200))
