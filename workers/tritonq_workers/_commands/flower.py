"""`tritonq flower`."""

from __future__ import annotations

import typer

from tritonq._settings import Settings
from tritonq_workers._app import App


def flower(context: typer.Context) -> None:
    """Run Flower. Further options go to Flower, such as --port and --basic-auth."""
    app = App(Settings.load())
    app.set_current()
    app.start(["flower", "--address=127.0.0.1", *context.args])
