"""Claims notifications from the outbox, and sends each one on a thread of its own."""

import logging
import threading
import uuid
from collections import Counter
from collections.abc import Callable

from tritonq.core.errors import StoreUnavailable
from tritonq.store import outbox
from tritonq.store.connection import Connection
from tritonq.store.outbox import Channel, Notification
from tritonq_workers.background.loop import Loop
from tritonq_workers.notifications import Undelivered
from tritonq_workers.notifications.callback import Callbacks
from tritonq_workers.notifications.settings import DeliverySettings, OnDoneSettings, WebhookSettings
from tritonq_workers.notifications.webhook import Webhooks
from tritonq_workers.settings import WorkerSettings

_log = logging.getLogger(__name__)
_POLL_SECONDS, _SHUTDOWN_SECONDS = 0.1, 2.0
MAX_IN_FLIGHT, MAX_IN_FLIGHT_PER_RECEIVER = 128, 8


def delivery_loops(settings: WorkerSettings, redis: Connection) -> list[Loop]:
    """Returns the loops, not yet started. Raises `InvalidSettings` for a bad `[webhooks]` or `[on_done]`."""
    webhooks, on_done = WebhookSettings.load(), OnDoneSettings.load()
    return [
        DeliveryLoop(redis, "webhook", Webhooks(webhooks).send, webhooks, grace=settings.lease_seconds),
        DeliveryLoop(redis, "on_done", Callbacks(on_done).send, on_done, grace=settings.lease_seconds),
    ]


class DeliveryLoop(Loop):
    """Sends one kind of notification. Another worker repeats an attempt `grace` seconds past its timeout."""

    def __init__(
        self,
        redis: Connection,
        kind: Channel,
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
        self._in_flight: Counter[str] = Counter()  # By receiver.

    def stop(self) -> None:
        """Waits briefly for attempts in flight. Another worker repeats those that take longer."""
        super().stop()
        with self._changed:
            self._changed.wait_for(lambda: not self._in_flight, _SHUTDOWN_SECONDS)

    def _dispatch(self) -> None:
        with self._claiming:
            with self._changed:
                in_flight = self._in_flight.copy()
            if self._stopping.is_set() or in_flight.total() >= MAX_IN_FLIGHT:
                return
            for notification in outbox.claim(
                self._redis,
                self._kind,
                loop=self._name,
                token=uuid.uuid4().hex,
                lease=self._lease,
                limit=MAX_IN_FLIGHT - in_flight.total(),
                receiver_limit=MAX_IN_FLIGHT_PER_RECEIVER,
                busy=in_flight,
            ):
                with self._changed:
                    threading.Thread(target=self._deliver, args=[notification], daemon=True).start()
                    self._in_flight[notification.receiver] += 1

    def _deliver(self, notification: Notification) -> None:
        try:
            self._attempt(notification)
        except StoreUnavailable as error:
            _log.warning("%s %s will be sent again: %s", self._kind, notification.id, error)
        finally:
            with self._changed:
                self._in_flight -= Counter([notification.receiver])
                self._changed.notify_all()
        self.step()  # Claim the next one now, so that the poll interval does not slow a backlog down.

    def _attempt(self, notification: Notification) -> None:
        try:
            self._send(notification)
        except Undelivered as problem:
            self._fail(notification, problem)
        except Exception as error:
            # Only the class is reported, since the error's text could quote the URL.
            self._fail(notification, Undelivered(f"the worker could not send it ({type(error).__name__})"))
        else:
            outbox.settle(self._redis, notification)

    def _fail(self, notification: Notification, problem: Undelivered) -> None:
        attempt, jobs = notification.attempt, [notification.job.id]
        last = problem.final or attempt > self._settings.retries
        delay = None if last else self._settings.retry_delay(attempt, problem.retry_after)
        outcome = "giving up" if delay is None else f"trying again in {delay:.0f} s"
        _log.warning("%s, attempt %d: %s; %s", self._kind, attempt, problem, outcome, extra={"jobs": jobs})
        outbox.settle(self._redis, notification, str(problem), delay)
