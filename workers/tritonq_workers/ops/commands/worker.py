"""`tritonq worker`."""

from __future__ import annotations

import os

import typer
from celery.bin.celery import celery

from tritonq_workers.celery_app.app import App
from tritonq_workers.settings import WorkerSettings

_DEFAULTS = ["--loglevel=INFO", "--without-gossip", "--without-mingle"]


def worker(context: typer.Context) -> None:
    """Run a worker. Further options go to `celery worker`, such as --concurrency, --pool and --queues."""
    app = App(WorkerSettings.load())
    app.set_current()
    arguments = ["worker", *_DEFAULTS, f"--hostname=tritonq-{os.getpid()}@%h", *context.args]
    # Not `app.worker_main`, which drops the exit code and answers a mistyped option with a traceback.
    celery.main(arguments, prog_name="tritonq", default_map={"app": app})
