"""Adapts each model's number of permits to how its calls have been answered."""

import math

from tritonq.store.leases import set_limit
from tritonq_workers.execution.load import ModelLoad
from tritonq_workers.execution.runtime import Runtime
from tritonq_workers.planning import limits
from tritonq_workers.planning.limits import Measurement
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.queue_time import QueueTime

TUNER_SECONDS = 0.1
_CAUTION_SECONDS = 60.0


class Tuner:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._queue_times: dict[tuple[str, str], QueueTime] = {}
        self._refused_at: dict[str, float] = {}

    def step(self) -> None:
        for (model, _), load in list(self._runtime.loads.items()):
            if claim := load.refused:
                load.refused, load.smallest_cost = None, min(1, 2 * claim.cost)
                load.last_step = claim.limit, claim.limit // 2
                self._refused_at[model] = self._runtime.clock()
                set_limit(self._runtime.redis, model, claim.limit // 2, measured_at=claim.limit)
            elif load.has_answers:
                self._adapt(model, load)

    def _adapt(self, model: str, load: ModelLoad) -> None:
        spec, settings = load.spec, self._runtime.settings.of_model(model)
        replicas = max(1, len(self._runtime.pools.of(model).serving(spec.name, spec.version)))
        fewest, most = limits.permit_range(spec, replicas, self._strictest(model, spec.name))
        if not (seen := load.measure(fewest, self._runtime.clock())) or fewest == most:
            return
        wanted = min(most, max(fewest, limits.next_limit(seen, self._headroom(model, load, seen, replicas))))
        if self._runtime.clock() - self._refused_at.get(model, -math.inf) < _CAUTION_SECONDS:
            wanted = min(wanted, seen.limit + 1)  # Triton's queue has a bound, which latency does not show.
        elif spec.takes_batches and spec.merges_requests:
            load.smallest_cost = limits.next_smallest_cost(
                load.smallest_cost, seen, wanted, spec.max_batch_size, settings.request_timeout
            )
        load.last_step = seen.limit, wanted
        if max(wanted, seen.limit) > fewest:
            set_limit(self._runtime.redis, model, wanted, measured_at=seen.limit)

    def _strictest(self, model: str, triton_name: str) -> ModelSettings:
        """Returns the settings with the lowest `max_in_flight`, among the names that share the permits."""
        settings, pools = self._runtime.settings, self._runtime.pools
        sharing = [
            settings.of_model(name)
            for name in (model, triton_name, *settings.models)
            if settings.triton_name(name) == triton_name and pools.of(name) is pools.of(model)
        ]
        return min(sharing, key=lambda each: each.max_in_flight or math.inf)

    def _headroom(self, model: str, load: ModelLoad, seen: Measurement, replicas: int) -> float:
        """Asks for Triton's statistics only if they could change the answer."""
        timeout = self._runtime.settings.of_model(model).request_timeout
        quick = limits.headroom_while_quick(seen, load.spec, replicas)
        if limits.headroom_while_parallel(seen, 0, timeout) <= quick:
            return quick
        queue_time = self._queue_times.setdefault(
            (model, load.spec.version), QueueTime(self._runtime.pools.of(model))
        )
        if (queue_seconds := queue_time.since_last_reading(load.spec)) is None:
            return max(quick, 1)
        # A distant Triton needs a round trip's worth of calls in its queue, or any pause leaves it idle.
        needless_wait = queue_seconds - queue_time.round_trip
        return max(quick, limits.headroom_while_parallel(seen, needless_wait, timeout))
