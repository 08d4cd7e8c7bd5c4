"""One Triton server, and what it last said about its models."""

import threading
import time
from collections.abc import Callable
from typing import Any

from tritonq_workers.triton.failures import Cause, TritonError
from tritonq_workers.triton.transport import Pending, Transport

ASK_SECONDS = 3.0
"""The deadline of every call other than inference and loading."""
_LOAD_SECONDS, _LOAD_AFTER_FAILURE_SECONDS, _LOAD_AFTER_SUCCESS_SECONDS = 3600.0, 5.0, 1.5
_DEPRIORITIZE_SECONDS = 5.0


class Replica:
    def __init__(self, address: str, transport: Transport, tls_problem: str | None) -> None:
        self.address, self.transport = address, transport
        self.problem: str | None = "not asked yet"
        """Why the server is down, or None while it is up."""
        self.ready: dict[str, set[str]] = {}
        """The versions of each model that it serves now."""
        self.not_ready: dict[str, dict[str, str]] = {}
        """The versions that it knows and does not serve, with the reason."""
        self.lists_models = True
        """False if we may not read the repository index, and so ask for each model by name."""
        self.in_flight = 0
        self._tls_problem = tls_problem
        self._lock = threading.Lock()
        self._deprioritized_until: dict[str, float] = {}
        self._loads: dict[str, tuple[Pending[Any], float]] = {}

    def ask(self, method: str, timeout: float = ASK_SECONDS, /, **fields: Any) -> Any:
        return self.transport.manage(method, fields, timeout).result()

    def start_refresh(self, models: set[str]) -> Callable[[], None]:
        """Asks what the server serves. Returns a function that waits for the answer and records it."""
        index = self.transport.manage("RepositoryIndex", {}, ASK_SECONDS)

        def finish() -> None:
            try:
                self._read_index(index.result().models)
            except TritonError as error:
                silent = error.failure.cause is Cause.TIMEOUT
                problem = "it does not answer" if silent else self._ask_by_name(models)
                self.problem = problem and (self._tls_problem or problem)

        return finish

    def serves(self, model: str, version: str) -> bool:
        return self.problem is None and version in self.ready.get(model, ())

    def deprioritize(self, model: str) -> None:
        """Prefers the other replicas for a while. Triton calls a model ready even if its process died."""
        self._deprioritized_until[model] = time.monotonic() + _DEPRIORITIZE_SECONDS

    def is_deprioritized(self, model: str) -> bool:
        return time.monotonic() < self._deprioritized_until.get(model, 0)

    def count_call(self, change: int) -> None:
        with self._lock:
            self.in_flight += change

    def has_failed_since_loading(self, model: str, version: str) -> bool:
        """If no request has failed, none of the model's processes has died."""
        try:
            statistics = self.ask("ModelStatistics", name=model, version=version).model_stats
        except TritonError:
            return True
        return any(each.inference_stats.fail.count for each in statistics)

    def load(self, model: str) -> str | None:
        """Starts a load, unless one is running or has just ended. Returns why the last one failed."""
        with self._lock:
            last, started_at = self._loads.get(model, (None, -_LOAD_AFTER_FAILURE_SECONDS))
            if last and not last.done():
                return None
            failure = None
            try:
                if last:
                    last.result()
            except TritonError as error:
                failure = str(error)
            wait = _LOAD_AFTER_FAILURE_SECONDS if failure else _LOAD_AFTER_SUCCESS_SECONDS
            # Someone else's load may carry a configuration, which ours would undo.
            loading = "loading" in self.not_ready.get(model, {}).values()
            if time.monotonic() - started_at >= wait and not loading:
                load = self.transport.manage("RepositoryModelLoad", {"model_name": model}, _LOAD_SECONDS)
                self._loads[model] = (load, time.monotonic())
        return failure

    def _read_index(self, index: Any) -> None:
        ready: dict[str, set[str]] = {}
        not_ready: dict[str, dict[str, str]] = {}
        for model in index:
            if model.state == "READY":
                ready.setdefault(model.name, set()).add(model.version)
            else:
                reason = model.reason or model.state.lower() or "not loaded"
                not_ready.setdefault(model.name, {})[model.version] = reason
        self.ready, self.not_ready, self.problem, self.lists_models = ready, not_ready, None, True

    def _ask_by_name(self, models: set[str]) -> str | None:
        """Returns the problem if the server does not answer these calls either."""
        ready = {}
        try:
            if not self.ask("ServerLive").live:
                return "it is shutting down"
            for model in models:
                if self.ask("ModelReady", name=model).ready:
                    ready[model] = set(self.ask("ModelMetadata", name=model).versions)
        except TritonError as error:
            return str(error)
        self.ready, self.not_ready, self.lists_models = ready, {}, False
        return None
