"""Settings: arguments first, then `TRITONQ_*` variables, then the TOML file named by `TRITONQ_CONFIG`."""

from __future__ import annotations

import codecs
import difflib
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FilePath,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from tritonq._errors import InvalidSettings
from tritonq._store.address import RedisAddress

MIB = 1 << 20
TABLES = ("gateway", "webhooks", "on_done", "stack")


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
        raise ValueError("use 1 to 64 letters, digits, dots, dashes and underscores")
    return name


CommaList = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_commas)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Name = Annotated[str, AfterValidator(_plain_name)]


class Section(BaseSettings):
    """The settings of one TOML table. A subclass names its `table` and its `env_prefix`."""

    model_config = SettingsConfigDict(extra="forbid", frozen=True, env_ignore_empty=True)
    table: ClassVar[str | None] = None

    @classmethod
    def load(cls, **arguments: Any) -> Self:
        try:
            return cls(**arguments)
        except ValidationError as error:
            # pydantic's own message repeats the values, which may be secrets.
            raise InvalidSettings("; ".join(map(cls._explain, error.errors()))) from None
        except SettingsError as error:
            raise InvalidSettings(f"{error}: its TRITONQ_* variable must hold JSON") from None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        file = _read_file()
        own = file.get(cls.table, {}) if cls.table else {k: v for k, v in file.items() if k not in TABLES}
        return init_settings, env_settings, InitSettingsSource(settings_cls, own)

    @classmethod
    def _explain(cls, problem: Any) -> str:
        path = [str(step) for step in problem["loc"]]
        name = ".".join(filter(None, [cls.table, *path]))
        if problem["type"] == "extra_forbidden":
            return f"unknown setting {name!r}{did_you_mean(path[-1], {*cls.model_fields} - {path[-1]})}"
        reason: str = problem["msg"].removeprefix("Value error, ")
        if len(path) == 1:
            name += f" ({cls.model_config.get('env_prefix')}{path[0].upper()})"
        return f"setting {name}: {reason}" if path else reason


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A clause that offers the closest known names, or nothing."""
    by_lower_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case)
    return f" (did you mean {' or '.join(repr(by_lower_case[each]) for each in close)}?)" if close else ""


def _read_file() -> dict[str, Any]:
    path = os.environ.get("TRITONQ_CONFIG")
    if not path:
        return {}
    try:
        data = Path(path).read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        file = tomllib.loads(data.decode("utf-16" if utf16 else "utf-8-sig"))
    except OSError as error:
        raise InvalidSettings(
            f"TRITONQ_CONFIG names {path}, which cannot be read: {error.strerror}"
        ) from None
    except UnicodeDecodeError:
        raise InvalidSettings(f"{path} (TRITONQ_CONFIG) is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidSettings(f"{path} (TRITONQ_CONFIG) is not valid TOML: {error}") from None
    for table in TABLES:
        if not isinstance(file.get(table, {}), dict):
            raise InvalidSettings(f"{table!r} in {path} must be a table: write it as [{table}]")
    return file


class ModelSettings(BaseModel):
    """How workers reach and call a model. Set at the top level for all, or in `[models.NAME]` for one."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    triton_url: CommaList = Field(default=("127.0.0.1:8001",), min_length=1)
    triton_tls: bool = False
    triton_ca_file: FilePath | None = None
    triton_cert_file: FilePath | None = None
    triton_key_file: FilePath | None = None
    triton_headers: dict[str, SecretStr] = {}
    triton_token_file: FilePath | None = None
    triton_channel_args: dict[str, int | str] = {}
    triton_compression: Literal["none", "gzip", "deflate"] = "none"
    triton_keepalive: Seconds | None = None
    triton_priority: NonNegativeInt = 0
    triton_queue_timeout: Seconds | None = None

    queue: Name = "default"
    batch_size: PositiveInt | None = None
    max_chunk_bytes: PositiveInt = 16 * MIB
    max_in_flight: PositiveInt | None = None
    group_by_length: bool = True
    load_on_demand: bool = False
    request_timeout: Seconds = 60
    retries: NonNegativeInt = 5
    backoff_base: Seconds = 0.1
    backoff_cap: Seconds = 10
    version_grace: Seconds = 60

    @field_validator("triton_url")
    @classmethod
    def _hosts_and_ports(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        for url in urls:
            host, _, port = url.rpartition(":")
            if not host or "/" in host or "@" in host or not port.isdecimal() or not 0 < int(port) < 65536:
                raise ValueError("write each address as host:port, with Triton's gRPC port and no scheme")
        return urls

    @field_validator("triton_headers")
    @classmethod
    def _sendable(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        for name, value in headers.items():
            plain_name = name.isascii() and name.translate(str.maketrans("-_.", "aaa")).isalnum()
            text = value.get_secret_value()
            if not (plain_name and text.isascii() and text.isprintable()):
                raise ValueError(f"gRPC cannot send header {name!r}: keep to printable ASCII on one line")
        return headers

    @model_validator(mode="after")
    def _whole_identity(self) -> Self:
        if (self.triton_cert_file is None) != (self.triton_key_file is None):
            raise ValueError("mutual TLS needs both triton_cert_file and triton_key_file")
        return self


class Settings(Section, ModelSettings):
    """The top level of the TOML file."""

    model_config = SettingsConfigDict(env_prefix="TRITONQ_")

    redis_url: SecretStr = SecretStr("redis://127.0.0.1:6379/0")
    namespace: Name = "tritonq"
    redis_patience: Seconds = 15
    wait_for_replicas: NonNegativeInt = 0

    max_job_bytes: PositiveInt = 8192 * MIB
    max_job_rows: Annotated[int, Field(gt=0, lt=2**31)] = 100_000_000
    max_tensors: PositiveInt = 256
    max_metadata_bytes: PositiveInt = 16 * 1024
    max_backlog_jobs: PositiveInt = 1_000_000
    max_store_bytes: PositiveInt | None = None

    pool: Literal["threads", "prefork"] = "threads"
    concurrency: PositiveInt = 8
    lease_seconds: Annotated[float, Field(ge=1, le=3600)] = 10
    log_format: Literal["text", "json"] = "text"
    models: dict[str, ModelSettings] = {}

    @field_validator("redis_url")
    @classmethod
    def _parsable(cls, url: SecretStr) -> SecretStr:
        RedisAddress.parse(url.get_secret_value())
        return url

    @property
    def redis(self) -> RedisAddress:
        return RedisAddress.parse(self.redis_url.get_secret_value())

    def declared_batch_size(self, model: str) -> int | None:
        """Only a model's own table can declare that its axis 0 is rows. The top-level value is a mere cap."""
        return self.models[model].batch_size if model in self.models else None

    def of_model(self, model: str) -> ModelSettings:
        """The top-level values, under what `[models.NAME]` sets."""
        own = self.models.get(model)
        if own is None:
            return self
        return self.model_copy(update={name: getattr(own, name) for name in own.model_fields_set})
