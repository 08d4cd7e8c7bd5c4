"""News of jobs: one subscription a process, shared by all who wait."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from redis.exceptions import RedisError

from tritonq.store.connection import Connection

_IDLE_SECONDS = 10.0
_SILENCE_SECONDS = 5.0
_FRESH_SECONDS = 0.02


class Watch:
    """One waiter's interest in some jobs. Open it before reading them, so that no news falls between."""

    def __init__(self, events: Events, ids: Iterable[str]) -> None:
        self._events = events
        self.ids = set(ids)
        self._news: set[str] = set()
        self.enclosed: dict[str, list[bytes]] = {}
        """The record and the result of each job whose news came with them."""
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._wake_loop: Callable[[], object] | None = None

    def __enter__(self) -> Watch:
        self._events.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._events.remove(self)

    def tell(self, ids: Iterable[str]) -> None:
        self._news.update(ids)
        if self._signals.empty():
            self._signals.put(None)
        if wake := self._wake_loop:
            with contextlib.suppress(RuntimeError):  # The waiter's loop has closed.
                wake()

    def take_news(self) -> set[str]:
        """The jobs that changed since the last call."""
        while not self._signals.empty():
            self._signals.get()
        return {self._news.pop() for _ in range(len(self._news))}

    def wait(self, seconds: float) -> None:
        self._events.listen()
        with contextlib.suppress(queue.Empty):
            self._signals.get(timeout=max(0, seconds))

    async def wait_async(self, seconds: float) -> None:
        self._events.listen()
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        self._wake_loop = lambda: loop.call_soon_threadsafe(woken.set)
        timer = loop.call_later(seconds, woken.set)
        try:
            if self._signals.empty():
                await woken.wait()
        finally:
            self._wake_loop = None
            timer.cancel()


class Events:
    """Listens on a thread of its own, for as long as anyone waits."""

    def __init__(self, redis: Connection) -> None:
        self._redis = redis
        # Reentrant, because the garbage collector may close an abandoned waiter at any point.
        self._lock = threading.RLock()
        self._watches: dict[str, list[Watch]] = {}
        self._listening = False
        self._needed_until = 0.0
        self._fresh = "", 0.0

    def expect(self, job_id: str) -> None:
        """Notes a job that is about to be submitted. Until there is news, a read would find nothing."""
        self._fresh = job_id, time.monotonic() + _FRESH_SECONDS

    def seconds_fresh(self, ids: Sequence[str]) -> float:
        """How long to wait for news of these jobs before the first read."""
        fresh, until = self._fresh
        return max(0, until - time.monotonic()) if ids == [fresh] else 0

    def add(self, watch: Watch) -> None:
        with self._lock:
            for job_id in watch.ids:
                self._watches[job_id] = [*self._watches.get(job_id, ()), watch]

    def remove(self, watch: Watch) -> None:
        with self._lock:
            for job_id in watch.ids:
                if others := [other for other in self._watches[job_id] if other is not watch]:
                    self._watches[job_id] = others
                else:
                    del self._watches[job_id]

    def listen(self) -> None:
        with self._lock:
            self._needed_until = time.monotonic() + _IDLE_SECONDS
            if not self._listening:
                self._listening = True
                threading.Thread(target=self._run, name="tritonq-events", daemon=True).start()

    def close(self) -> None:
        self._needed_until = 0.0

    def _run(self) -> None:
        while self._still_needed():
            try:
                self._subscribe()
            except (RedisError, OSError, ValueError):
                time.sleep(0.25)

    def _still_needed(self) -> bool:
        with self._lock:
            self._listening = time.monotonic() < self._needed_until
            return self._listening

    def _subscribe(self) -> None:
        link = self._redis.open()
        try:
            link.send_command("SUBSCRIBE", self._redis.key("events"))
            link.read_response()
            self._tell(list(self._watches))  # Anything may have happened while nobody listened.
            heard_at = time.monotonic()
            while time.monotonic() < self._needed_until and not self._redis.moved(link):
                if not link.can_read(0.5):
                    if time.monotonic() - heard_at < _SILENCE_SECONDS:
                        continue
                    link.send_command("PING")
                kind, *_, payload = link.read_response()
                heard_at = time.monotonic()
                if kind == b"message":
                    ids, *enclosed = payload.split(b"\0", 2)
                    self._tell(ids.decode().split(), enclosed)
        finally:
            link.disconnect()

    def _tell(self, ids: Sequence[str], enclosed: list[bytes] | None = None) -> None:
        if self._fresh[0] in ids:
            self._fresh = "", 0.0
        news: dict[Watch, list[str]] = {}
        for job_id in ids:
            for watch in self._watches.get(job_id, ()):
                news.setdefault(watch, []).append(job_id)
                if enclosed:
                    watch.enclosed[job_id] = enclosed
        for watch, changed in news.items():
            watch.tell(changed)
