"""Log lines that name their jobs, model and task, as text or as JSON."""

import contextlib
import json
import logging
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from tritonq.core.text import one_line

_FIELDS = ("model", "task", "jobs")
_context: ContextVar[dict[str, Any] | None] = ContextVar("log_context", default=None)


@contextlib.contextmanager
def log_context(**fields: Any) -> Iterator[None]:
    token = _context.set(fields)
    try:
        yield
    finally:
        _context.reset(token)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        known = (_context.get() or {}) | vars(record)
        fields = {name: known[name] for name in _FIELDS if name in known}
        message = record.getMessage()
        if record.exc_info and record.exc_info[0]:
            message += "\n" + self.formatException(record.exc_info)
        if self._as_json:
            entry = {"time": time, "level": record.levelname, "logger": record.name, "message": message}
            return json.dumps(entry | fields)
        # Further lines are indented, so that no message can pose as an entry of its own.
        message = "\n    ".join(map(one_line, message.splitlines()))
        named = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
        return f"{time} {record.levelname} {message}{named}"


def set_up_logs(log_format: str, level: int | str, file: str | None = None) -> None:
    handler = logging.FileHandler(file) if file else logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(_Formatter(as_json=log_format == "json"))
    logging.basicConfig(level=level, handlers=[handler], force=True)
    if logging.getLogger().level > logging.DEBUG:
        # We log each task ourselves, in more detail than Celery does.
        for name in ("celery.worker.strategy", "celery.app.trace"):
            logging.getLogger(name).setLevel(logging.WARNING)
