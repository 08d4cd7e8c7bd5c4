"""`tritonq up`: the whole system on this machine, until Ctrl-C."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from tritonq import Client, InvalidSettings
from tritonq_workers.devstack import StackError
from tritonq_workers.devstack.backends import served_models
from tritonq_workers.devstack.cache import say
from tritonq_workers.devstack.group import interrupt_on_signals, running
from tritonq_workers.devstack.process import Process
from tritonq_workers.devstack.redis import RedisServer
from tritonq_workers.devstack.repository import SAMPLE_MODELS
from tritonq_workers.devstack.services import Flower, Gateway, Worker
from tritonq_workers.devstack.settings import StackSettings
from tritonq_workers.devstack.triton import TritonServer
from tritonq_workers.settings import WorkerSettings


def _port_of(what: str) -> Any:
    return typer.Option(min=0, max=65535, metavar="PORT", help=f"{what}. 0 takes a free one.")


def up(
    models: Annotated[
        Path | None, typer.Option(help="A Triton model repository. By default, one model: 'double'.")
    ] = None,
    workers: Annotated[int, typer.Option(min=0, max=64, help="How many workers to run.")] = 1,
    flower: Annotated[bool, typer.Option(help="Run Flower.")] = True,
    gateway: Annotated[bool, typer.Option(help="Run the HTTP gateway.")] = True,
    redis_port: Annotated[int, _port_of("Redis's port")] = 6379,
    triton_port: Annotated[int, _port_of("Triton's gRPC port")] = 8001,
    flower_port: Annotated[int, _port_of("Flower's port")] = 5555,
    gateway_port: Annotated[int, _port_of("The HTTP gateway's port")] = 8080,
    data_dir: Annotated[Path | None, typer.Option(help="Where jobs and logs are kept.")] = None,
) -> None:
    """Run Redis, Triton, a worker, Flower and the gateway on loopback, until Ctrl-C.

    A Redis or Triton that the settings name (TRITONQ_REDIS_URL, TRITONQ_TRITON_URL) is used, not started.
    """
    _require("celery", "tritonclient", *(["fastapi"] if gateway else []))
    interrupt_on_signals()
    settings = WorkerSettings.load()
    folder = (data_dir or StackSettings.load().data_dir).absolute()
    servers: list[Process] = []
    env: dict[str, str] = {}
    shown: dict[str, str] = {}

    if "redis_url" in settings.model_fields_set:
        with Client(redis_patience=2) as client:
            client.jobs(limit=1)  # Fail now if Redis is down. A worker would silently wait for it.
        shown["Redis"] = f"{settings.redis} (from the settings)"
    else:
        servers.append(redis := RedisServer(folder, port=redis_port, persistent=True))
        shown["Redis"] = env["TRITONQ_REDIS_URL"] = redis.url

    if "triton_url" not in settings.model_fields_set:
        models = models or SAMPLE_MODELS
        served = served_models(models)
        triton = TritonServer(models, folder, port=triton_port, packages=served.packages, args=served.args)
        servers.append(triton)
        env["TRITONQ_TRITON_URL"] = triton.url
        shown["Triton"] = f"{triton.url} (serves {', '.join(served.names)})"
    elif models:
        raise InvalidSettings(
            "--models starts a Triton, but triton_url (TRITONQ_TRITON_URL) names one: leave out one of them"
        )
    else:
        shown["Triton"] = f"{','.join(settings.triton_url)} (from the settings)"

    services: list[Process] = [Worker(env, folder, name=f"worker-{n + 1}") for n in range(workers)]
    if flower:
        services.append(dashboard := Flower(env, folder, port=flower_port))
        shown["Flower"] = dashboard.url
    if gateway:
        services.append(http := Gateway(env, folder, port=gateway_port))
        shown["Gateway"] = http.url
    shown["Data"] = str(folder)

    with suppress(KeyboardInterrupt), _lock_data_dir(folder):
        for process in (*servers, *services):
            process.log.unlink(missing_ok=True)
        say("Starting ...")
        with running(servers, services):
            _announce(shown, env)
            while not (dead := [each for each in (*servers, *services) if not each.running]):
                time.sleep(0.2)
            raise dead[0].failure("has died")


def _require(*modules: str) -> None:
    """Fails early on a missing module. The children that import them start only after the downloads."""
    for module in modules:
        if find_spec(module) is None:
            raise StackError(
                f"`tritonq up` needs the [all] extra (no module named {module!r}): "
                "install tritonq again as tritonq[all]"
            )


@contextmanager
def _lock_data_dir(folder: Path) -> Iterator[None]:
    """Keeps a second `tritonq up` out, since two Redis servers would corrupt one append-only file."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "up.lock").open("w")
    except OSError as error:
        raise StackError(f"cannot keep data in {folder}: {error.strerror}. Give another --data-dir") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StackError(
                f"another `tritonq up` is using {folder}: stop it, or give another --data-dir and other ports"
            ) from None
        yield


def _announce(shown: dict[str, str], env: dict[str, str]) -> None:
    for name, address in shown.items():
        print(f"  {name:<8} {address}")
    defaults = WorkerSettings.model_fields
    if (url := env.get("TRITONQ_REDIS_URL")) and url != defaults["redis_url"].default.get_secret_value():
        print(f"For clients: export TRITONQ_REDIS_URL={url}")
    if (url := env.get("TRITONQ_TRITON_URL")) and url not in defaults["triton_url"].default:
        print(f"For doctor, models and server: export TRITONQ_TRITON_URL={url}")
    print("tritonq is up. Ctrl-C stops it.", flush=True)
