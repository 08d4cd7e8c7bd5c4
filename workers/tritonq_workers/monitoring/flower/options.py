"""Flower's own options, with defaults that suit tritonq, and checked before it starts."""

from __future__ import annotations

from collections.abc import Sequence

from flower import command
from flower.options import options
from tornado.options import Error as OptionError

from tritonq.core.errors import InvalidSettings
from tritonq.core.text import did_you_mean

_DEFAULTS = {
    "address": None,  # Tells "not given" from the empty address, which means every interface.
    "max_tasks": 10_000,
    "max_workers": 1000,
    "purge_offline_workers": 3600,
    "tasks_columns": "name,uuid,state,result,runtime,received,worker,exception",
}


def apply_options(arguments: Sequence[str]) -> None:
    """Flower's `FLOWER_*` variables, its configuration file and `arguments` each win over our defaults."""
    for argument in arguments:
        _check_known(argument)
    for name, value in _DEFAULTS.items():
        setattr(options, name, value)
    try:
        command.apply_env_options()
        command.apply_options("tritonq flower", arguments)
    except (OptionError, ValueError, FileNotFoundError) as error:
        raise InvalidSettings(f"Flower refused an option: {error}") from None

    if not all(":" in login and login != ":" for login in options.basic_auth or ()):
        raise InvalidSettings("write each login of --basic-auth (FLOWER_BASIC_AUTH) as USER:PASSWORD")
    if options.max_tasks < 1 or not 0 <= options.port < 65536:
        raise InvalidSettings("Flower needs a --max-tasks of 1 or more, and a --port below 65536")
    if options.address is None:
        options.address = "" if options.basic_auth or options.auth else "127.0.0.1"
    command.extract_settings()
    command.setup_logging()


def _check_known(argument: str) -> None:
    """Flower passes over what it does not know, so a mistyped login would leave it open."""
    if not argument.startswith("-"):
        raise InvalidSettings("write each of Flower's options as --name=value, with no space")
    if not command.is_flower_option(argument):
        name = argument.lstrip("-").partition("=")[0]
        known = [each.replace("_", "-") for each in options]
        raise InvalidSettings(f"Flower has no option {name!r}{did_you_mean(name, known)}")
