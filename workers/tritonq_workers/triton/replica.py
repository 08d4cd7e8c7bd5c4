"""One Triton server, and what it last said about its models."""

import threading
import time
from collections.abc import Iterator
from typing import Any

from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.credentials import tls_problem
from tritonq_workers.triton.failures import TritonError
from tritonq_workers.triton.health import HealthCheck
from tritonq_workers.triton.inventory import Inventory
from tritonq_workers.triton.question import ASK_SECONDS
from tritonq_workers.triton.transport import Pending, Transport

_LOAD_SECONDS, _LOAD_AFTER_FAILURE_SECONDS, _LOAD_AFTER_SUCCESS_SECONDS = 3600.0, 5.0, 1.5


class Replica:
    def __init__(self, address: str, transport: Transport, settings: ModelSettings) -> None:
        self.address, self.transport = address, transport
        self.problem: str | None = "not asked yet"
        """Why the server is down, or None while it is up."""
        self.inventory = Inventory(transport)
        self.in_flight = 0
        self._health = HealthCheck(address, transport, settings.triton_keepalive)
        self._tls_problem = tls_problem(settings)
        self._lock = threading.Lock()
        self._loads: dict[str, tuple[Pending[Any], float]] = {}

    @property
    def ready(self) -> dict[str, set[str]]:
        return self.inventory.ready

    @property
    def not_ready(self) -> dict[str, dict[str, str]]:
        return self.inventory.not_ready

    @property
    def lists_models(self) -> bool:
        return self.inventory.lists_models

    def ask(self, method: str, timeout: float = ASK_SECONDS, /, **fields: Any) -> Any:
        return self.transport.manage(method, fields, timeout).result()

    def check(self) -> Iterator[None]:
        """Finds out whether the server is up. It yields before each wait, so that checks can overlap."""
        problem = yield from self._health.run()
        self.problem = problem and (self._tls_problem or problem)

    def serves(self, model: str, version: str) -> bool:
        return self.problem is None and version in self.ready.get(model, ())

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
