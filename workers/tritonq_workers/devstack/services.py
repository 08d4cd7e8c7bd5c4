"""tritonq's own processes, run as an operator runs them."""

import secrets
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from tritonq_workers.devstack.ports import LOOPBACK, accepts, free_port
from tritonq_workers.devstack.process import Process

# -P keeps a file such as redis.py in the user's current folder from shadowing a library.
_TRITONQ = (sys.executable, "-P", "-m", "tritonq")


class Worker(Process):
    """`env` overrides our own variables. `name` is Celery's node name; `args` go to Celery."""

    def __init__(
        self, env: Mapping[str, str], folder: Path, *, name: str | None = None, args: Sequence[str] = ()
    ) -> None:
        self.name = name or f"worker-{secrets.token_hex(3)}"
        super().__init__("The worker", Path(folder) / f"{self.name}.log")
        self._env, self._args = env, args

    def _command(self) -> tuple[Sequence[str], Mapping[str, str]]:
        node = self.name if "@" in self.name else f"{self.name}@%h"
        return [*_TRITONQ, "worker", f"--hostname={node}", *self._args], self._env

    def _ready(self) -> bool:
        return " ready." in self._logged()


class _WebService(Process):
    subcommand: str
    host_option: str

    def __init__(
        self, env: Mapping[str, str], folder: Path, *, port: int | None = None, args: Sequence[str] = ()
    ) -> None:
        self.port = port or free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        log = Path(folder) / f"{self.subcommand}-{self.port}.log"
        super().__init__(self.title, log, [(LOOPBACK, self.port)])
        self._env, self._args = env, [f"--port={self.port}", f"{self.host_option}={LOOPBACK}", *args]

    def _command(self) -> tuple[Sequence[str], Mapping[str, str]]:
        return [*_TRITONQ, self.subcommand, *self._args], self._env


class Flower(_WebService):
    title, subcommand, host_option = "Flower", "flower", "--address"

    def _ready(self) -> bool:
        # Only the port is checked, since a URL prefix or TLS would break a request to a fixed route.
        return accepts(LOOPBACK, self.port)


class Gateway(_WebService):
    title, subcommand, host_option = "The gateway", "gateway", "--host"

    def _ready(self) -> bool:
        with closing(HTTPConnection(LOOPBACK, self.port, timeout=1)) as http:
            try:
                http.request("GET", "/v2/health/live")
                return http.getresponse().status == 200
            except (OSError, HTTPException):
                return False
