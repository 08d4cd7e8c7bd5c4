"""The asyncio client. Its methods are those of `Client` and `Job`, awaited."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from tritonq._core import Core, ModelInfo, checked_id, checked_ids
from tritonq._errors import TritonqError
from tritonq._options import JobOptions
from tritonq._per_process import PerProcess
from tritonq._results import Part, Result
from tritonq._stats import Stats, read_stats
from tritonq._status import JobStatus
from tritonq._steps import Steps, call_async, iterate_async, run_async

T = TypeVar("T")
_THREADS = 12


class AsyncJob:
    """A handle on a job. See `Job`."""

    def __init__(self, client: AsyncClient, job_id: str) -> None:
        self._client, self._core = client, client._core
        self.id = job_id

    def __repr__(self) -> str:
        return f"<AsyncJob {self.id}>"

    async def status(self) -> JobStatus:
        return await self._client._call(self._core.status, self.id)

    async def wait(self, timeout: float | None = None) -> JobStatus:
        return await self._client._run(self._core.reader(timeout).wait(self.id))

    async def result(self, timeout: float | None = None, partial: bool = False) -> Result:
        return await self._client._run(self._core.reader(timeout).result(self.id, partial=partial))

    def stream(self, after: str | None = None, timeout: float | None = None) -> AsyncIterator[Part]:
        return iterate_async(self._client._threads.get(), self._core.reader(timeout).stream(self.id, after))

    async def cancel(self) -> JobStatus:
        return await self._client._call(self._core.cancel, self.id)

    async def retry(self) -> JobStatus:
        return await self._client._call(self._core.retry, self.id)

    async def delete(self) -> None:
        await self._client._call(self._core.delete, self.id)


class AsyncClient:
    """See `Client`. Encoding and I/O run on a few threads, so it never blocks a loop and serves any loop."""

    def __init__(self, redis_url: str | None = None, **settings: Any) -> None:
        self._core = Core(redis_url, settings)
        self._threads = PerProcess(lambda: ThreadPoolExecutor(_THREADS, thread_name_prefix="tritonq"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def submit(self, model: str, inputs: Any, **options: Unpack[JobOptions]) -> AsyncJob:
        return self.job(await self._call(self._core.submit, model, inputs, options))

    async def submit_many(
        self, model: str, list_of_inputs: Sequence[Any], **options: Unpack[JobOptions]
    ) -> list[AsyncJob]:
        return await self._call(self._core.submit_many, model, list_of_inputs, options, self.job)

    async def infer(
        self, model: str, inputs: Any, timeout: float | None = None, **options: Unpack[JobOptions]
    ) -> Result:
        return await self._run(self._core.infer(model, inputs, timeout, options))

    @overload
    async def results(
        self,
        jobs: Iterable[AsyncJob | str],
        timeout: float | None = None,
        return_exceptions: Literal[False] = False,
    ) -> list[Result]: ...

    @overload
    async def results(
        self, jobs: Iterable[AsyncJob | str], timeout: float | None = None, return_exceptions: bool = False
    ) -> list[Result | TritonqError]: ...

    async def results(
        self, jobs: Iterable[AsyncJob | str], timeout: float | None = None, return_exceptions: bool = False
    ) -> list[Any]:
        reader = self._core.reader(timeout)
        return await self._run(reader.results(checked_ids(jobs), keep_errors=return_exceptions))

    def job(self, id: str) -> AsyncJob:
        return AsyncJob(self, checked_id(id))

    async def jobs(
        self, state: str | None = None, model: str | None = None, limit: int = 100, after: str | None = None
    ) -> list[JobStatus]:
        return await self._call(self._core.jobs, state, model, limit, after)

    async def models(self) -> list[ModelInfo]:
        return await self._call(self._core.models)

    async def stats(self) -> Stats:
        return await self._call(read_stats, self._core.redis)

    async def close(self) -> None:
        if threads := self._threads.take():
            await asyncio.to_thread(threads.shutdown)
        self._core.close()

    def _of(self, owner: str) -> Self:
        """See `Core.of`."""
        view = copy.copy(self)
        view._core = self._core.of(owner)
        return view

    async def _call(self, function: Callable[..., T], *args: Any) -> T:
        return await call_async(self._threads.get(), function, *args)

    async def _run(self, steps: Steps[T]) -> T:
        return await run_async(self._threads.get(), steps)
