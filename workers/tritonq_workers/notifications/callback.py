"""Sends a job's `on_done` task to the broker of the user's own Celery app."""

import json
import uuid
from typing import Any
from urllib.parse import unquote

from celery import Celery

from tritonq.core.errors import InvalidSettings
from tritonq.store.outbox import Notification
from tritonq_workers.notifications import Undelivered
from tritonq_workers.notifications.settings import OnDoneSettings

# A signature may choose where and when its task runs, but not how the task is serialized or sent.
_OPTIONS = {
    *("queue", "exchange", "routing_key", "priority", "countdown", "eta", "expires"),
    *("time_limit", "soft_time_limit", "task_id", "shadow", "headers", "ignore_result", "link", "link_error"),
}


class Callbacks:
    def __init__(self, settings: OnDoneSettings) -> None:
        self._timeout = settings.timeout
        self._url = settings.broker_url.get_secret_value() if settings.broker_url else None
        if self._url is None:
            return
        self._app = Celery("on_done", set_as_current=False, backend="disabled", loader="app", fixups=[])
        try:
            self._app.conf.update(settings.celery, broker_url=self._url)
            self._connection().get_transport_cls()
        except Exception as error:
            raise InvalidSettings(
                f"settings on_done.broker_url and on_done.celery: Celery cannot use them "
                f"({type(error).__name__}): check the URL, and install its transport's package"
            ) from None

    def send(self, notification: Notification) -> None:
        if self._url is None:
            raise Undelivered("the worker knows no broker for it: set TRITONQ_ON_DONE_BROKER_URL")
        task = _task(notification)
        # A new connection each time is never stale, and never shared with a forked child.
        with self._connection() as connection:
            try:
                connection.ensure_connection(max_retries=0)
                self._app.send_task(**task, connection=connection, serializer="json", retry=False)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                for secret in filter(None, [self._url, connection.password]):
                    cause = cause.replace(secret, "***").replace(unquote(secret), "***")
                raise Undelivered(f"the broker did not take it ({cause:.300})") from None

    def _connection(self) -> Any:
        limits = ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout")
        options = {"confirm_publish": True, "max_retries": 0, **dict.fromkeys(limits, self._timeout)}
        return self._app.connection_for_write(
            self._url,
            connect_timeout=self._timeout,
            transport_options=options | self._app.conf.broker_transport_options,
        )


def _task(notification: Notification) -> dict[str, Any]:
    """Returns `send_task`'s arguments. The job id goes first, unless the signature is immutable."""
    job = notification.job
    signature = json.loads(job.notify["on_done"])
    ours = [] if signature.get("immutable") else [job.id]
    return {
        "name": signature["task"],
        "args": [*ours, *signature.get("args", ())],
        "kwargs": signature.get("kwargs"),
        "task_id": str(uuid.uuid5(uuid.NAMESPACE_OID, notification.id)),
        **{name: value for name, value in signature.get("options", {}).items() if name in _OPTIONS},
    }
