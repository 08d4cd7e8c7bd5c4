"""The rules for permits, run against simple models of how latency grows with the calls in flight."""

import math
from types import SimpleNamespace

import pytest

from tritonq_workers.execution.bursts import largest_burst
from tritonq_workers.execution.load import ModelLoad
from tritonq_workers.planning import limits
from tritonq_workers.planning.limits import Measurement, permit_range
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.settings import ModelSettings

SPEC = ModelSpec("m", "1", 8, {}, {})
FEWEST, MOST = permit_range(SPEC, 1, ModelSettings())


def settled_limit(seconds, at_once, start, network=0.0, queue_is_hidden=False, crowded=True):
    """The model runs `at_once` calls at a time. A large job has all permits but one."""

    def latency(limit):
        return max(network + seconds, (limit - 1) * seconds / at_once)

    limit, history = start, []
    for _ in range(30):
        seen = Measurement(limit, crowded, limit - 1, latency(limit), latency(FEWEST))
        queued = 0 if queue_is_hidden else seen.latency - seconds - network
        headroom = max(
            limits.headroom_while_quick(seen, SPEC, 1), limits.headroom_while_parallel(seen, queued, 60)
        )
        history.append(limit := min(MOST, max(FEWEST, limits.next_limit(seen, headroom))))
    assert len(set(history[-10:])) == 1
    return limit


@pytest.mark.parametrize("start", [FEWEST, MOST])
@pytest.mark.parametrize("seconds", [0.001, 0.02, 0.2, 3])
def test_permits_settle_where_triton_is_busy_and_its_queue_is_short(seconds, start):
    limit = settled_limit(seconds, 1, start)
    assert limit >= 65 or (limit - 1) * seconds >= 0.06
    assert limit == FEWEST or (limit - 1) * seconds <= 0.15


@pytest.mark.parametrize("queue_is_hidden", [False, True])
def test_a_model_gets_about_as_many_calls_as_it_runs_at_once(queue_is_hidden):
    assert 64 < settled_limit(0.5, 64, FEWEST, queue_is_hidden=queue_is_hidden) <= 3 * 64 + 1
    assert settled_limit(0.5, 10_000, FEWEST, queue_is_hidden=queue_is_hidden) == MOST


def test_a_distant_triton_gets_enough_calls_to_fill_the_link():
    assert 100 < settled_limit(0.001, 1, FEWEST, network=0.1) < 200


def test_permits_that_are_not_used_do_not_grow():
    assert settled_limit(0.001, 1, FEWEST, crowded=False) == FEWEST


@pytest.mark.parametrize(
    ("last_step", "calls"),
    [((0, 0), 6), ((12, 47), 24), ((12, 12), 6), ((12, 5), 6), ((3, 12), 6), ((300, 1025), 6)],
    ids=["not measured", "grown", "kept", "lowered", "grown before the claim", "forgotten since"],
)
def test_the_next_slice_is_sized_for_permits_that_grew_after_the_claim(last_step, calls):
    load = ModelLoad(SPEC)
    load.last_step = last_step
    assert load.calls_after(SimpleNamespace(limit=12, calls=6)) == calls


def test_calls_that_near_request_timeout_get_no_company():
    assert settled_limit(20, 10_000, FEWEST) == FEWEST


@pytest.mark.parametrize(
    ("seconds", "at_once", "calls"), [(0.15, 48, 3 * 48), (0.15, 1, 12), (1, 1, 12), (10, 1, 3)]
)
def test_small_requests_fill_a_batch_only_if_the_model_answers_them_together(seconds, at_once, calls):
    cost = 1.0
    for _ in range(10):
        latency, lowest = (seconds * (1 + (n - 1) / at_once) for n in (3 / cost, 3))
        cost = limits.next_smallest_cost(cost, Measurement(3, True, 3 / cost, latency, lowest), 3, 48, 60)
    assert 3 / cost == pytest.approx(calls)


@pytest.mark.parametrize(
    ("calls", "latency", "instances", "batches"),
    [
        (32, 0.05, 1, 8),
        (512, 0.2, 1, 32),
        (2, 0.001, 1, 1),
        (64, 0.05, 64, 1),
        (128, 4, 1, 1),
        (32, math.inf, 1, 1),
    ],
    ids=["fast", "distant", "few permits", "many instances", "slow", "not measured"],
)
def test_only_a_model_that_answers_many_calls_in_a_moment_gets_bursts(calls, latency, instances, batches):
    assert largest_burst(calls, latency, instances) == batches
