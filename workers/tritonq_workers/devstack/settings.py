"""The `[stack]` table: where the local stack keeps its files, and which programs it runs."""

import os
import shutil
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field, field_validator
from pydantic_settings import SettingsConfigDict

from tritonq.core.settings import Seconds, Section

Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


def _xdg(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or fallback) / "tritonq"


class StackSettings(Section):
    model_config = SettingsConfigDict(env_prefix="TRITONQ_STACK_")
    table: ClassVar[str | None] = "stack"

    cache_dir: Folder = Field(default_factory=lambda: _xdg("XDG_CACHE_HOME", "~/.cache"))
    data_dir: Folder = Field(default_factory=lambda: _xdg("XDG_STATE_HOME", "~/.local/state"))
    conda_channel: str = "conda-forge"
    redis_server: Path | None = None
    tritonserver: Path | None = None
    start_timeout: Seconds = 300

    @field_validator("redis_server", "tritonserver")
    @classmethod
    def _runnable(cls, program: Path | None) -> Path | None:
        if program is None:
            return None
        if found := on_path(str(program.expanduser())):
            return found
        raise ValueError(f"{program} is not a program: give the path of an executable file")


def on_path(program: str) -> Path | None:
    found = shutil.which(program)
    return Path(found).absolute() if found else None
