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

from tritonq.core.per_process import PerProcess
from tritonq.store.events import Watch

T = TypeVar("T")
_END: Any = object()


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


class Threads:
    """Runs blocking work for an event loop. It survives a fork, and can be used again after `close`."""

    def __init__(self, count: int, name: str = "tritonq") -> None:
        self._pool = PerProcess(lambda: ThreadPoolExecutor(count, name))

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(_start(self._pool.get(), function, *args))

    async def iterate(self, steps: Steps[T]) -> AsyncGenerator[T, None]:
        pool = self._pool.get()
        while True:
            running = _start(pool, next, steps, _END)
            try:
                step = await asyncio.wrap_future(running)
                if step is _END:
                    return
                if isinstance(step, Pause):
                    await step.watch.wait_async(step.seconds)
                else:
                    yield step
            except (asyncio.CancelledError, GeneratorExit):
                _close_after(running, pool, steps)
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
        if pool := self._pool.take():
            await asyncio.to_thread(pool.shutdown)


def _start(pool: ThreadPoolExecutor, function: Callable[..., T], *args: Any) -> Future[T]:
    return pool.submit(contextvars.copy_context().run, function, *args)


def _close_after(running: Future[Any], pool: ThreadPoolExecutor, steps: Steps[Any]) -> None:
    """Lets an abandoned operation clean up, off the event loop, once its current step is over."""
    if running.done():
        with contextlib.suppress(RuntimeError):  # The pool is shut down, so the garbage collector closes it.
            pool.submit(steps.close)
    else:
        running.add_done_callback(lambda _: steps.close())
