"""The workers' settings: how to reach Triton, how to call each model, and how many tasks to run at once."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FilePath,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from tritonq.core.settings import MIB, ClientSettings, CommaList, Name, Seconds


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
    triton_shared_memory: Literal["auto"] | bool = "auto"
    triton_priority: NonNegativeInt = 0
    triton_queue_timeout: Seconds | None = None

    queue: Name = "default"
    batch_size: PositiveInt | None = None
    max_chunk_bytes: PositiveInt = 16 * MIB
    max_in_flight: PositiveInt | None = None
    group_by_length: bool = True
    share_requests: bool | None = None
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

    @field_validator("triton_shared_memory", mode="wrap")
    @classmethod
    def _auto_or_bool(cls, value: object, parse: Callable[[object], object]) -> object:
        try:
            return parse(value)
        except ValueError:
            raise ValueError('write "auto", true or false') from None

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


class WorkerSettings(ClientSettings, ModelSettings):
    """The whole top level of the TOML file. A new field also goes into the clients' `WORKER_KEYS`."""

    model_config = ClientSettings.model_config

    pool: Literal["threads", "prefork"] = "threads"
    concurrency: PositiveInt = 8
    lease_seconds: Annotated[float, Field(ge=1, le=3600)] = 10
    log_format: Literal["text", "json"] = "text"
    models: dict[str, ModelSettings] = {}

    def of_model(self, model: str) -> ModelSettings:
        """Returns the top-level values, overridden by those of `[models.NAME]`."""
        own = self.models.get(model)
        if own is None:
            return self
        return self.model_copy(update={name: getattr(own, name) for name in own.model_fields_set})

    def declared_batch_size(self, model: str) -> int | None:
        """Only a model's own table can declare that its axis 0 is rows. The top-level value is just a cap."""
        return self.models[model].batch_size if model in self.models else None
