"""Lets the sync and async clients share the code of every operation that waits.

Such an operation is a generator. It does its own blocking I/O, yields a `Pause` when it has to wait
for an event, and yields its results. `run` and `iterate` drive it on the caller's thread. `Threads`
runs each step on a thread pool and spends the pauses on the event loop, where they cost no thread.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from tritonq.core.errors import StoreUnavailable
from tritonq.core.per_process import PerProcess
from tritonq.store.events import Watch

T = TypeVar("T")
_END: Any = object()
_CLOSED = "the client was closed during this call: await its calls before you close it"


class Pause(NamedTuple):
    """Asks the driver to wait until a watched job changes, for at most `seconds`."""

    watch: Watch
    seconds: float


Steps = Generator[T | Pause, None, None]
"""An operation, which yields its results between its pauses."""
Waits = Generator[Pause, None, T]
"""A part of an operation, which returns its result. Call it with `yield from`."""


def iterate(steps: Steps[T]) -> Generator[T, None, None]:
    with contextlib.closing(steps):
        for step in steps:
            if isinstance(step, Pause):
                step.watch.wait(step.seconds)
            else:
                yield step


def run(steps: Steps[T]) -> T:
    """Runs an operation that has one result, and returns it."""
    (result,) = iterate(steps)
    return result


class _Pool:
    """Threads, and the operations that they have begun and not yet ended."""

    def __init__(self, count: int, name: str) -> None:
        self._count, self._threads = count, ThreadPoolExecutor(count, name)
        self._closed = False
        self._between_steps: dict[Steps[Any], Watch | None] = {}

    def start(self, function: Callable[..., T], *args: Any) -> Future[T]:
        try:
            return self._threads.submit(contextvars.copy_context().run, function, *args)
        except RuntimeError:
            if self._closed:
                raise StoreUnavailable(_CLOSED) from None
            raise

    def advance(self, steps: Steps[T]) -> T | Pause:
        """Runs an operation's next step, and returns what it yields, or `_END`."""
        self._between_steps.pop(steps, None)
        step: T | Pause = next(steps, _END)
        if step is not _END:
            self._between_steps[steps] = step.watch if isinstance(step, Pause) else None
        return step

    def end_after(self, running: Future[Any], steps: Steps[Any]) -> None:
        """Lets an abandoned operation clean up, off the event loop, once its current step is over."""
        if running.done():
            with contextlib.suppress(RuntimeError):  # The threads are shut down, so `close` ends it.
                self._threads.submit(self._end, steps)
        else:
            running.add_done_callback(lambda _: self._end(steps))

    def close(self) -> None:
        """Waits for the steps that have started, and then ends every operation."""
        self._closed = True
        self._threads.shutdown()
        with ThreadPoolExecutor(self._count) as threads:
            threads.map(self._end, list(self._between_steps))

    def _end(self, steps: Steps[Any]) -> None:
        if (watch := self._between_steps.pop(steps, _END)) is not _END:
            steps.close()
            if watch:
                watch.notify(())  # Its caller wakes, and finds that it can start no further step.


class Threads:
    """Runs blocking work for an event loop. It survives a fork, and can be used again after `close`."""

    def __init__(self, count: int, name: str = "tritonq") -> None:
        self._pool = PerProcess(lambda: _Pool(count, name))

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._pool.get().start(function, *args))

    async def iterate(self, steps: Steps[T]) -> AsyncGenerator[T, None]:
        pool = self._pool.get()
        while True:
            running = pool.start(pool.advance, steps)
            try:
                step = await asyncio.wrap_future(running)
                if step is _END:
                    return
                if isinstance(step, Pause):
                    await step.watch.wait_async(step.seconds)
                else:
                    yield step
            except (asyncio.CancelledError, GeneratorExit):
                pool.end_after(running, steps)
                raise

    async def run(self, steps: Steps[T]) -> T:
        def closed_before_result() -> Steps[T]:
            """Ends the operation in the step that has its result, which saves a trip to the pool."""
            with contextlib.closing(steps):
                for step in steps:
                    if not isinstance(step, Pause):
                        break
                    yield step
            yield step

        async with contextlib.aclosing(self.iterate(closed_before_result())) as results:
            return await anext(results)

    async def close(self) -> None:
        """Returns when all operations have cleaned up. Their callers get `StoreUnavailable`."""
        if pool := self._pool.take():
            # Without the shield, a cancellation could stop the closing before it has begun.
            await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, pool.close))
