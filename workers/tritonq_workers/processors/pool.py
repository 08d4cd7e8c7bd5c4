"""The child processes of each processor, and the steps that wait for one."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from tritonq.core.errors import InvalidSettings
from tritonq.core.per_process import PerProcess
from tritonq_workers.planning.view import Declaration
from tritonq_workers.processors.process import POLL_SECONDS, ProcessorError, ProcessorProcess
from tritonq_workers.settings import ModelSettings, WorkerSettings

Step = Callable[[ProcessorProcess], None]
"""Work for a free process. It runs on that process's thread, and must not raise."""
_log = logging.getLogger(__name__)
_GROW_AFTER_FAILURE_SECONDS = 30.0


class ProcessorPool:
    """Starts with one process. It adds another when a step has to wait, behind slow steps or a hung one."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self.first = ProcessorProcess(settings, self._grow_if_behind)
        self._steps: deque[tuple[float, Step]] = deque()
        self._changed = threading.Condition()
        self._threads = 0
        self._may_grow = True

    def submit(self, step: Step) -> None:
        with self._changed:
            self._steps.append((time.monotonic(), step))
            self._changed.notify()
            if not self._threads:
                self._add_thread(lambda: self._serve(self.first))

    def _serve(self, process: ProcessorProcess) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._steps)
                _, step = self._steps.popleft()
            self._grow_if_behind()
            step(process)
            del step  # It holds a chunk's tensors.

    def _grow_if_behind(self) -> None:
        with self._changed:
            is_behind = self._steps and time.monotonic() - self._steps[0][0] > POLL_SECONDS
            if is_behind and self._may_grow and self._threads < self._settings.processor_processes:
                self._may_grow = False
                self._add_thread(self._start_and_serve)

    def _start_and_serve(self) -> None:
        """Takes no step until the new process is ready, which may be seconds away."""
        process = ProcessorProcess(self._settings, self._grow_if_behind)
        while True:
            try:
                process.start()
                break
            except ProcessorError as error:
                _log.warning("%s\n%s", error, error.traceback)
                time.sleep(_GROW_AFTER_FAILURE_SECONDS)
        self._may_grow = True
        self._serve(process)

    def _add_thread(self, run: Callable[[], None]) -> None:
        self._threads += 1
        threading.Thread(target=run, name="processor", daemon=True).start()


class Processors:
    """All the processors in a worker's settings. A forked worker process gets pools of its own."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = {name: settings.of_model(name) for name, t in settings.models.items() if t.processor}
        self._pools = PerProcess(lambda: {name: ProcessorPool(own) for name, own in self._settings.items()})
        self.declarations: dict[str, Declaration] = {}
        """What the processor of each model declares, once it has been loaded."""

    def load_all(self, *, keep_running: bool) -> None:
        """Starts each processor, to read its declaration. Raises `InvalidSettings` if one cannot start."""
        for model in self._settings:
            self.load(model, keep_running=keep_running)

    def load(self, model: str, *, keep_running: bool) -> Declaration:
        process = self.pool(model).first
        try:
            self.declarations[model] = process.start()
        except ProcessorError as error:
            remedy = "correct the setting, or put the module in the working directory or on PYTHONPATH"
            hint = f" ({remedy})" if "ModuleNotFoundError" in error.traceback else ""
            raise InvalidSettings(f"[models.{model}]: {error}{hint}") from error
        if not keep_running:
            process.close()
        return self.declarations[model]

    def pool(self, model: str) -> ProcessorPool:
        return self._pools.get()[model]
