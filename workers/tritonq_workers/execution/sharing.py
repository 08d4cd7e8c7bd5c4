"""Decides whether rows of different jobs may go to a model in one request.

An answer is divided among the jobs by axis 0. If that axis is something else, such as the objects that a
detector found, and its length happens to match, then one job would get another's output.
"""

from tritonq.store import catalog
from tritonq.store.connection import Connection
from tritonq_workers.planning.spec import ModelSpec

ALIGNED_ANSWERS_NEEDED = 20


class Sharing:
    """What this process knows of one model version. An answer is aligned if axis 0 matches its request's."""

    def __init__(self, redis: Connection, spec: ModelSpec, share_requests: bool | None) -> None:
        self._redis, self._model, self._version = redis, spec.name, spec.version
        self._possible = spec.dynamic_batching if share_requests is None else share_requests
        self._possible &= not spec.one_row_requests
        self._answers_needed = 0 if share_requests else ALIGNED_ANSWERS_NEEDED
        self._misaligned = False

    def is_allowed(self) -> bool:
        return self._possible and self._answers_needed <= 0 and not self._misaligned

    def ask_other_workers(self) -> None:
        if self._possible and catalog.is_misaligned(self._redis, self._model, self._version):
            self._misaligned = True

    def note_aligned(self) -> None:
        self._answers_needed -= 1

    def note_misaligned(self) -> None:
        already_known, self._misaligned = self._misaligned, True
        if not already_known:
            catalog.mark_misaligned(self._redis, self._model, self._version)


class SharingByModel:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis
        self._known: dict[tuple[str, str], tuple[ModelSpec, Sharing]] = {}

    def of(self, spec: ModelSpec, share_requests: bool | None) -> Sharing:
        """A model that is reloaded with another configuration has to prove itself again."""
        key = spec.name, spec.version
        if key not in self._known or self._known[key][0] != spec:
            self._known[key] = spec, Sharing(self._redis, spec, share_requests)
        return self._known[key][1]

    def allowed_models(self) -> dict[str, bool]:
        return {spec.name: True for spec, sharing in list(self._known.values()) if sharing.is_allowed()}
