"""`tritonq worker`."""

import os

import typer

from tritonq_workers.celery_app.app import App
from tritonq_workers.celery_app.internals import run_worker_command
from tritonq_workers.settings import WorkerSettings

_DEFAULTS = ["--loglevel=INFO", "--without-gossip", "--without-mingle"]


def worker(context: typer.Context) -> None:
    """Run a worker. Further options go to `celery worker`, such as --concurrency, --pool and --queues."""
    app = App(WorkerSettings.load())
    app.set_current()
    run_worker_command(app, [*_DEFAULTS, f"--hostname=tritonq-{os.getpid()}@%h", *context.args])
