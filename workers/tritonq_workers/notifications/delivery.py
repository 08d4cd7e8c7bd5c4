"""Takes notices of one kind from the outbox, and gives each attempt a thread of its own."""

from __future__ import annotations

import logging
import random
import threading
import uuid
from collections import Counter
from collections.abc import Callable

from tritonq.core.errors import StoreUnavailable
from tritonq.store import outbox
from tritonq.store.connection import Connection
from tritonq.store.outbox import Kind, Notification
from tritonq_workers.background.loop import Loop
from tritonq_workers.notifications.settings import DeliverySettings

_log = logging.getLogger(__name__)
_POLL_SECONDS, _PARTING_SECONDS = 0.1, 2.0
AT_ONCE, AT_ONCE_A_RECEIVER = 128, 8


class Undelivered(Exception):
    """An attempt failed. The message goes into the job's status, so it holds no secret."""

    def __init__(self, message: str, *, final: bool = False, retry_after: float = 0) -> None:
        super().__init__(message)
        self.final, self.retry_after = final, retry_after


class DeliveryLoop(Loop):
    """Another worker takes over an attempt that is not settled `grace` seconds after its timeout."""

    def __init__(
        self,
        redis: Connection,
        kind: Kind,
        send: Callable[[Notification], None],
        settings: DeliverySettings,
        *,
        grace: float,
    ) -> None:
        super().__init__(kind, self._dispatch, _POLL_SECONDS)
        self._redis, self._kind, self._send, self._settings = redis, kind, send, settings
        self._lease = settings.timeout + grace
        self._name = uuid.uuid4().hex
        self._claiming = threading.Lock()
        self._changed = threading.Condition()
        self._busy: Counter[str] = Counter()

    def stop(self) -> None:
        """Lets quick attempts end, so that they are not repeated. The slow ones are left to their leases."""
        super().stop()
        with self._changed:
            self._changed.wait_for(lambda: not self._busy, _PARTING_SECONDS)

    def _dispatch(self) -> None:
        with self._claiming:
            with self._changed:
                busy = self._busy.copy()
            if self._stopping.is_set() or busy.total() >= AT_ONCE:
                return
            for notice in outbox.claim(
                self._redis,
                self._kind,
                courier=self._name,
                token=uuid.uuid4().hex,
                lease=self._lease,
                room=AT_ONCE - busy.total(),
                share=AT_ONCE_A_RECEIVER,
                busy=busy,
            ):
                with self._changed:
                    threading.Thread(target=self._carry, args=[notice], daemon=True).start()
                    self._busy[notice.receiver] += 1

    def _carry(self, notice: Notification) -> None:
        try:
            self._attempt(notice)
        except StoreUnavailable as error:
            _log.warning("%s %s will be sent again: %s", self._kind, notice.id, error)
        finally:
            with self._changed:
                self._busy -= Counter([notice.receiver])
                self._changed.notify_all()
        self.step()  # A backlog moves at the receiver's pace, not at the poll's.

    def _attempt(self, notice: Notification) -> None:
        try:
            self._send(notice)
        except Undelivered as problem:
            self._fail(notice, problem)
        except Exception as error:
            # Its text could quote the URL.
            self._fail(notice, Undelivered(f"the worker could not send it ({type(error).__name__})"))
        else:
            outbox.settle(self._redis, notice)

    def _fail(self, notice: Notification, problem: Undelivered) -> None:
        last = problem.final or notice.attempt > self._settings.retries
        delay = None if last else backoff(self._settings, notice.attempt, problem.retry_after)
        _log.warning(
            "%s, attempt %d: %s; %s",
            self._kind,
            notice.attempt,
            problem,
            "giving up" if delay is None else f"trying again in {delay:.0f} s",
            extra={"jobs": [notice.job.record["id"]]},
        )
        outbox.settle(self._redis, notice, str(problem), delay)


def backoff(settings: DeliverySettings, attempt: int, asked: float) -> float:
    """Seconds until the next attempt. A receiver may ask for more, up to the cap."""
    longest = min(settings.backoff_cap, settings.backoff_base * 2.0 ** min(attempt - 1, 64))
    return max(random.uniform(longest / 2, longest), min(asked, settings.backoff_cap))
