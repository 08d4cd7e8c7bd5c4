"""Checks every table of settings, and looks for mistyped variables."""

import contextlib
import os
from collections.abc import Iterator
from importlib import import_module

from tritonq.core.errors import InvalidSettings
from tritonq.core.settings import Section
from tritonq.core.text import did_you_mean
from tritonq_workers.ops.doctor.findings import Finding, ok, problem, warning
from tritonq_workers.settings import WorkerSettings

_DEFINE_TABLES = (
    "tritonq.gateway.settings",
    "tritonq_workers.notifications.settings",
    "tritonq_workers.devstack.settings",
)


def check_settings(settings: WorkerSettings) -> Iterator[Finding]:
    file = os.environ.get("TRITONQ_CONFIG")
    yield ok(f"namespace {settings.namespace!r}, with {file or 'no settings file'}")
    for module in _DEFINE_TABLES:
        with contextlib.suppress(ModuleNotFoundError):  # Its extra is not installed.
            import_module(module)
    known = {"TRITONQ_CONFIG"}
    for section in _sections(Section):
        known |= {f"{section.model_config.get('env_prefix')}{name}".upper() for name in section.model_fields}
        try:
            section.load()
        except InvalidSettings as error:
            yield problem(str(error))
    for name in sorted(os.environ):
        if name.upper().startswith("TRITONQ_") and name.upper() not in known:
            yield warning(f"{name} is no setting{did_you_mean(name, known)}", "correct it or unset it")


def _sections(base: type[Section]) -> Iterator[type[Section]]:
    for section in base.__subclasses__():
        if section.model_config.get("env_prefix"):
            yield section
        yield from _sections(section)
