"""What this process has measured of a model under load. Tasks add to it, and the limit tuner reads it."""

import math
from statistics import fmean

from tritonq.store.leases import Claim, ClaimHints
from tritonq_workers.planning.limits import SEND_FOR_SECONDS, Measurement
from tritonq_workers.planning.spec import ModelSpec

_LONGEST_FILL_MS = 40
_SLOW_SECONDS = 0.1


class ModelLoad:
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.smallest_cost = 1.0
        """The least part of a permit that one request takes."""
        self.last_step = (0, 0)
        """The model's number of permits before and after the tuner's last decision."""
        self.refused: Claim | None = None
        """A task for which Triton has had no room, since the tuner last looked."""
        self.burst_failed_at = -math.inf
        self.latency = self.lowest_latency = self._waiting_since = math.inf
        self._answers: list[tuple[Claim, float]] = []
        self._shapes_vary = any(-1 in each.dims for each in spec.inputs.values())

    def hints(self, *, shares_requests: bool) -> ClaimHints:
        # Jobs with different shapes need a request each. Where that costs little, the claim allows for it.
        apart = self._shapes_vary and self.smallest_cost < 1
        quarter_ms = 250 * self.lowest_latency if self.lowest_latency < math.inf else 0
        fill_ms = int(min(_LONGEST_FILL_MS, quarter_ms))
        rounds = 1 if self.is_slow else max(1, int(SEND_FOR_SECONDS / self.latency))
        return ClaimHints(shares_requests and not apart, self.smallest_cost, fill_ms, rounds)

    def calls_after(self, claim: Claim) -> int:
        """Returns the claim's calls, scaled up if the tuner has raised the permits after that claim."""
        before, after = self.last_step
        return math.ceil(claim.calls * after / before) if claim.limit == before < after else claim.calls

    @property
    def is_slow(self) -> bool:
        """Whether a call takes far longer than a new task does."""
        return self.spec.decoupled or _SLOW_SECONDS < self.lowest_latency < math.inf

    @property
    def has_answers(self) -> bool:
        return bool(self._answers)

    def note_answer(self, claim: Claim, latency: float, requests: int = 1) -> None:
        self._answers.extend([(claim, latency)] * requests)

    def measure(self, light_load: int, now: float) -> Measurement | None:
        """Sums up the answers under the latest number of permits, once about half a round of them is in.

        Calls that stream for long give no further first response, so it waits for at most two rounds' time.
        Up to `light_load` calls in flight, their latency is taken as the lowest, even if it has risen.
        """
        # An answer that another thread adds meanwhile may be dropped, which does no harm.
        limit = max(self._answers, key=lambda answer: answer[0].now_ms)[0].limit
        answers = self._answers = [answer for answer in self._answers if answer[0].limit == limit]
        calls = fmean([claim.held / claim.cost for claim, _ in answers])
        latency = max(1e-6, fmean([seconds for _, seconds in answers]))
        self._waiting_since = min(self._waiting_since, now)
        if len(answers) < max(2, calls / 2) and now - self._waiting_since < 2 * latency:
            return None
        self._answers, self._waiting_since, self.latency = [], math.inf, latency
        self.lowest_latency = latency if calls <= light_load else min(latency, self.lowest_latency)
        crowded = any(2 * claim.held >= limit for claim, _ in answers)
        return Measurement(limit, crowded, calls, latency, self.lowest_latency)
