"""A real Redis on loopback."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tritonq_workers.devstack.conda import conda_prefix
from tritonq_workers.devstack.ports import LOOPBACK, free_port
from tritonq_workers.devstack.process import Process
from tritonq_workers.devstack.settings import StackSettings, on_path

# A test checks that these match configs/redis.conf, which explains them.
PERSISTENT = {"appendonly": "yes", "appendfsync": "everysec", "save": "", "maxmemory-policy": "noeviction"}
_VOLATILE = {"appendonly": "no", "save": ""}


def redis_program() -> Path:
    """Returns the `redis-server` that the settings name, else the one on PATH, else conda-forge's."""
    own = StackSettings.load().redis_server or on_path("redis-server")
    return own or conda_prefix("redis", "redis-server>=7.2,<9") / "bin" / "redis-server"


class RedisServer(Process):
    """`args` override our directives. The first may be a config file, which Sentinel needs."""

    def __init__(
        self, folder: Path, *, port: int | None = None, persistent: bool = False, args: Sequence[str] = ()
    ) -> None:
        self.port = port or free_port()
        self.url = f"redis://{LOOPBACK}:{self.port}/0"
        super().__init__("Redis", Path(folder) / f"redis-{self.port}.log", [(LOOPBACK, self.port)])
        place = {"bind": LOOPBACK, "port": str(self.port), "dir": str(self.log.parent)}
        self._directives = place | (PERSISTENT if persistent else _VOLATILE)
        self._args = [str(arg) for arg in args]

    def _command(self) -> tuple[Sequence[str], Mapping[str, str]]:
        file = [arg for arg in self._args[:1] if not arg.startswith("--")]
        ours = [word for name, value in self._directives.items() for word in (f"--{name}", value)]
        # Redis refuses to start under a locale that the machine lacks.
        return [str(redis_program()), *file, *ours, *self._args[len(file) :]], {"LC_ALL": "C"}

    def _ready(self) -> bool:
        # Unlike a PING, the log needs no password or TLS. The line appears once the data is loaded.
        logged = self._logged()
        return "Ready to accept connections" in logged or "Sentinel ID is" in logged
