"""`tritonq worker`."""

from __future__ import annotations

import os

import typer
from celery.bin.celery import celery

from tritonq._settings import Settings
from tritonq_workers._app import App

_DEFAULTS = ["--loglevel=INFO", "--without-gossip", "--without-mingle"]


def worker(context: typer.Context) -> None:
    """Run a worker. Further options go to `celery worker`, such as --concurrency, --pool and --queues."""
    app = App(Settings.load())
    app.set_current()
    arguments = ["worker", *_DEFAULTS, f"--hostname=tritonq-{os.getpid()}@%h", *context.args]
    # Not `app.worker_main`, which drops the exit code and answers a mistyped option with a traceback.
    celery.main(arguments, prog_name="tritonq", default_map={"app": app})
