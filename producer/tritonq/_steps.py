"""Waiting, written once for both clients.

An operation that waits is a generator. It does its own blocking I/O, yields a `Pause` whenever it
has to wait for news, and yields its results. The sync client runs it in the caller's thread. The
async one runs each step in a small thread pool, and spends the pauses on the event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple, TypeVar

from tritonq._store.events import Watch

T = TypeVar("T")
_END: Any = object()


class Pause(NamedTuple):
    watch: Watch
    seconds: float


Steps = Generator[T | Pause, None, None]


def iterate(steps: Steps[T]) -> Generator[T, None, None]:
    with contextlib.closing(steps):
        for step in steps:
            if isinstance(step, Pause):
                step.watch.wait(step.seconds)
            else:
                yield step


def run(steps: Steps[T]) -> T:
    """The one result of an operation."""
    (result,) = iterate(steps)
    return result


async def iterate_async(threads: Executor, steps: Steps[T]) -> AsyncGenerator[T, None]:
    while True:
        running = _start(threads, next, steps, _END)
        try:
            step = await asyncio.wrap_future(running)
            if step is _END:
                return
            if isinstance(step, Pause):
                await step.watch.wait_async(step.seconds)
            else:
                yield step
        except (asyncio.CancelledError, GeneratorExit):
            _close_after(running, threads, steps)
            raise


async def run_async(threads: Executor, steps: Steps[T]) -> T:
    def to_next_pause() -> Steps[T]:
        """Saves a trip to the pool, by ending the operation in the step that has its result."""
        with contextlib.closing(steps):
            for step in steps:
                if not isinstance(step, Pause):
                    break
                yield step
        yield step

    async with contextlib.aclosing(iterate_async(threads, to_next_pause())) as results:
        return await anext(results)


async def call_async(threads: Executor, function: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(_start(threads, function, *args))


def _start(threads: Executor, function: Callable[..., T], *args: Any) -> Future[T]:
    return threads.submit(contextvars.copy_context().run, function, *args)


def _close_after(running: Future[Any], threads: Executor, steps: Steps[Any]) -> None:
    """Lets an abandoned operation tidy up, off the event loop, once its current step is over."""
    if running.done():
        with contextlib.suppress(RuntimeError):  # The client is closed; the garbage collector does it.
            threads.submit(steps.close)
    else:
        running.add_done_callback(lambda _: steps.close())
