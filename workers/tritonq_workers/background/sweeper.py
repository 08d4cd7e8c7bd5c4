"""Recovers the tasks whose worker or Celery message was lost. Every worker runs this loop."""

import logging

from tritonq.store import leases
from tritonq.store.connection import Connection

SWEEP_SECONDS = 0.05
_log = logging.getLogger(__name__)


def sweep(redis: Connection) -> None:
    rescued, resent = leases.sweep(redis)
    if rescued or resent:
        _log.warning("rescued %d tasks from lost workers, and sent %d lost messages again", rescued, resent)
