"""What an operator runs: `tritonq worker`, or `celery -A tritonq_workers worker`.

The public modules are `tritonq_workers.processing` and `tritonq_workers.testing`. All else is internal.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    """Builds `app` when Celery asks for it, so that an import reads no settings."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tritonq_workers.celery_app.app import App
    from tritonq_workers.settings import WorkerSettings

    return globals().setdefault("app", App(WorkerSettings.load()))
