"""A relay in front of Redis that stops an upload part-way, for as long as a test wants."""

import math
import socket
import threading
from contextlib import suppress

from tests.deployment.relay import Relay

_SHORT_COMMANDS = 1 << 16


class Valve(Relay):
    """Passes `allowed` bytes to Redis. A new connection may still send a few short commands after that."""

    def __init__(self, port, allowed=math.inf):
        super().__init__(port)
        self.redis_url, self.uploaded, self.downloaded = f"redis://{self.url}", 0, 0
        self._allowed, self._changed = allowed, threading.Condition()
        self.is_holding = False

    def allow(self, total=math.inf):
        with self._changed:
            self._allowed, self.is_holding = total, False
            self._changed.notify_all()

    def __exit__(self, *_):
        super().__exit__()
        self.allow()

    def _pass_on(self, source, target, record):
        passed = 0
        with suppress(OSError):
            while data := source.recv(1 << 16):
                passed += len(data)
                if record is self.sent:
                    self._count_upload(len(data), may_hold=passed > _SHORT_COMMANDS)
                else:
                    self.downloaded += len(data)
                target.sendall(data)
        for each in (source, target):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _count_upload(self, size, *, may_hold):
        with self._changed:
            while may_hold and self.uploaded >= self._allowed:
                self.is_holding = True
                self._changed.wait()
            self.uploaded += size
