"""Starts the real Flower, with our pages laid over its own."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flower import command, urls
from flower.app import Flower, rewrite_handler
from flower.options import options
from tornado import template, web
from tornado.ioloop import PeriodicCallback

from tritonq._core import Core
from tritonq._errors import TritonqError
from tritonq_workers._app import App
from tritonq_workers._flower import jobs, metrics, overview
from tritonq_workers._flower.broker import BrokerPage
from tritonq_workers._flower.options import apply_options
from tritonq_workers._logs import set_up_logs

_HERE = Path(__file__).parent
_MOST_EVENTS_PENDING = 10_000
_ROUTES = [
    web.url(r"/inference/?", overview.OverviewPage, name="inference"),
    web.url(r"/inference/figures", overview.Figures, name="figures"),
    web.url(r"/inference/jobs", jobs.JobsPage, name="jobs"),
    web.url(r"/inference/jobs/([^/]+)", jobs.JobPage, name="job"),
    web.url(r"/inference/jobs/([^/]+)/(cancel|retry)", jobs.JobAction, name="job_action"),
    web.url(r"/inference/static/(.+)", overview.Asset, {"path": str(_HERE / "static")}, name="asset"),
    web.url(r"/broker", BrokerPage),
    web.url(r"/metrics", metrics.Metrics),
]


def serve(arguments: Sequence[str]) -> None:
    # A page or a scrape should soon say that Redis is away, and not wait for it as a job does.
    core = Core(None, {"redis_patience": 1})
    apply_options(arguments)
    if core.settings.log_format == "json":
        set_up_logs("json", "DEBUG" if options.logging == "debug" else "INFO")
    server = _Server(core)
    try:
        port = server.start_http_server()
    except OSError as error:
        place = options.unix_socket or f"{options.address or '*'}:{options.port}"
        raise TritonqError(
            f"Flower cannot listen on {place} ({error.strerror}): choose another --port or --address"
        ) from None
    command.print_banner(server.capp, server.ssl_options is not None, port)
    signal.signal(signal.SIGTERM, command.sigterm_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            server.start()
    finally:
        server.stop()


class _Server(Flower):  # type: ignore[misc]
    def __init__(self, core: Core) -> None:
        app = App(core.settings)
        app.set_current()
        super().__init__(capp=app, options=options, **urls.settings, template_loader=_Templates(), core=core)
        prefix = options.url_prefix
        self.add_handlers(".*", [rewrite_handler(each, prefix) if prefix else each for each in _ROUTES])
        self._room = threading.Semaphore(_MOST_EVENTS_PENDING)
        self.events.on_event = self._offer_event
        PeriodicCallback(self._forget_workers, 60_000).start()

    def _offer_event(self, event: dict[str, Any]) -> None:
        """Drops the events that Flower is too slow for, which it would queue without limit."""
        if self._room.acquire(blocking=False):
            self.io_loop.add_callback(self._take_event, event)

    def _take_event(self, event: dict[str, Any]) -> None:
        self._room.release()
        self.events.state.event(event)

    def _forget_workers(self) -> None:
        """Flower's --max-workers bounds only one of the places where it keeps them."""
        self.purge_offline_worker_metrics()
        state = self.events.state
        for kept in (state.counter, self.inspector.workers):
            for name in set(kept) - set(state.workers):
                del kept[name]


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
