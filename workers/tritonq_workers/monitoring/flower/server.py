"""Starts the real Flower, with our pages laid over its own."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flower import command, urls
from flower.app import Flower, rewrite_handler
from flower.options import options
from tornado import template, web
from tornado.ioloop import PeriodicCallback

from tritonq.client.service import JobService
from tritonq.client.steps import Threads
from tritonq.core.errors import TritonqError
from tritonq_workers.celery_app.app import App
from tritonq_workers.logs import set_up_logs
from tritonq_workers.monitoring import prometheus
from tritonq_workers.monitoring.flower import jobs, overview
from tritonq_workers.monitoring.flower.broker import BrokerPage
from tritonq_workers.monitoring.flower.memory import EventGate, forget_workers
from tritonq_workers.monitoring.flower.options import apply_options
from tritonq_workers.settings import WorkerSettings

_HERE = Path(__file__).parent
_ROUTES = [
    web.url(r"/inference", overview.OverviewPage, name="inference"),
    web.url(r"/inference/", overview.OverviewPage),
    web.url(r"/inference/figures", overview.Figures, name="figures"),
    web.url(r"/inference/jobs", jobs.JobsPage, name="jobs"),
    web.url(r"/inference/jobs/([^/]+)", jobs.JobPage, name="job"),
    web.url(r"/inference/jobs/([^/]+)/(cancel|retry)", jobs.JobAction, name="job_action"),
    web.url(r"/inference/static/(.+)", overview.Asset, {"path": str(_HERE / "static")}, name="asset"),
    web.url(r"/broker", BrokerPage),
    web.url(r"/metrics", prometheus.Metrics),
]


def serve(arguments: Sequence[str]) -> None:
    # A page or a scrape should soon say that Redis is away, and not wait for it as a job does.
    core = JobService(None, {"redis_patience": 0.1})
    apply_options(arguments)
    if WorkerSettings.load().log_format == "json":
        set_up_logs("json", "DEBUG" if options.logging == "debug" else "INFO")
    server = _build(core)
    try:
        port = server.start_http_server()
    except OSError as error:
        place = options.unix_socket or f"{options.address or '*'}:{options.port}"
        raise TritonqError(
            f"Flower cannot listen on {place} ({error.strerror}): choose another --port or --address"
        ) from None
    command.print_banner(server.capp, server.ssl_options is not None, port)
    signal.signal(signal.SIGTERM, command.sigterm_handler)
    with contextlib.suppress(KeyboardInterrupt, SystemExit):
        server.start()
    server.stop()
    # Python would wait for Flower's threads, and they wait for Redis for as long as it is away.
    logging.shutdown()
    os._exit(0)


def _build(core: JobService) -> Any:
    app = App(WorkerSettings.load(redis_patience=0.1))
    app.set_current()
    # Threads of our own, since an outage of Redis can hold all of Flower's.
    ours = {"core": core, "threads": Threads(4), "template_loader": _Templates()}
    flower = Flower(capp=app, options=options, **urls.settings, **ours)
    prefix = options.url_prefix
    flower.add_handlers(".*", [rewrite_handler(each, prefix) if prefix else each for each in _ROUTES])
    flower.events.on_event = EventGate(flower).offer
    PeriodicCallback(lambda: forget_workers(flower), 60_000).start()
    return flower


class _Templates(template.BaseLoader):
    """Ours, and then Flower's, whose navigation bar gains a tab."""

    def resolve_path(self, name: str, parent_path: str | None = None) -> str:
        return name

    def _create_template(self, name: str) -> template.Template:
        text = self._read(name)
        if name == "navbar.html":
            text = text.replace("</ul>", self._read("tab.html") + "</ul>", 1)
        return template.Template(text, name=name, loader=self)

    def _read(self, name: str) -> str:
        ours = _HERE / "templates" / name
        return (ours if ours.exists() else Path(urls.settings["template_path"], name)).read_text("utf-8")
