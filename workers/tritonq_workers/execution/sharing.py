"""Decides whether rows of different jobs may go to a model in one request.

An answer is divided among the jobs by axis 0. If that axis is something else, such as the objects that a
detector found, and its length happens to match, then one job would get another's output.
"""

from collections.abc import Sequence

from tritonq.store import catalog
from tritonq.store.connection import Connection
from tritonq_workers.planning.spec import ModelSpec

ALIGNED_ANSWERS_NEEDED = 20


class Sharing:
    """What this process knows of one model version. An answer is aligned if axis 0 matches its request's.

    `outputs` are those that a task asks for, or none for all.
    """

    def __init__(self, redis: Connection, spec: ModelSpec, share_requests: bool | None) -> None:
        self._redis, self.spec = redis, spec
        self._possible = spec.takes_batches and (
            spec.dynamic_batching if share_requests is None else share_requests
        )
        self._answers_needed = {} if share_requests else dict.fromkeys(spec.outputs, ALIGNED_ANSWERS_NEEDED)
        self._misaligned = False

    def is_allowed(self, outputs: Sequence[str] = ()) -> bool:
        proven = self._answers_needed.keys().isdisjoint(outputs) if outputs else not self._answers_needed
        return self._possible and proven and not self._misaligned

    def ask_other_workers(self) -> None:
        if self._possible and catalog.is_misaligned(self._redis, self.spec.name, self.spec.version):
            self._misaligned = True

    def note_aligned(self, outputs: Sequence[str]) -> None:
        # Threads that race here can only lose a count, which errs on the safe side.
        self._answers_needed = {
            name: left
            for name, needed in self._answers_needed.items()
            if (left := needed - (not outputs or name in outputs))
        }

    def note_misaligned(self) -> None:
        already_known, self._misaligned = self._misaligned, True
        if not already_known:
            catalog.mark_misaligned(self._redis, self.spec.name, self.spec.version)


class SharingByModel:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis
        self._by_version: dict[tuple[str, str], Sharing] = {}
        self._last_used: dict[str, tuple[Sharing, Sequence[str]]] = {}

    def of(self, spec: ModelSpec, share_requests: bool | None, outputs: Sequence[str]) -> Sharing:
        """A model that is reloaded with another configuration has to prove itself again."""
        sharing = self._by_version.get(key := (spec.shown_name, spec.version))
        if sharing is None or sharing.spec != spec:
            sharing = self._by_version[key] = Sharing(self._redis, spec, share_requests)
        self._last_used[spec.shown_name] = sharing, outputs
        return sharing

    def allowed_models(self) -> dict[str, bool]:
        """Returns the models whose next task will probably share requests."""
        last_used = list(self._last_used.items())
        return {name: True for name, (sharing, outputs) in last_used if sharing.is_allowed(outputs)}
