"""The workers' settings: how to reach Triton, how to call each model, and how many tasks to run at once."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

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
from tritonq_workers.triton_url import TritonUrl

_TLS_FIELDS = ("triton_tls", "triton_ca_file", "triton_cert_file")
_ONE_NAME_ONLY = {"triton_model", "processor", "processor_args", "pad", "trim"}
"""The settings that say what a name means, which it takes from no other table."""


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

    triton_model: str | None = Field(default=None, min_length=1)
    processor: str | None = None
    processor_args: dict[str, Any] = {}
    processor_processes: PositiveInt = 4
    pad: dict[str, bool | int | float | str] = {}
    trim: tuple[str, ...] = ()

    @field_validator("processor")
    @classmethod
    def _module_and_class(cls, target: str | None) -> str | None:
        if target is not None and not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", target):
            raise ValueError("write it as 'package.module:Class'")
        return target

    @field_validator("triton_url")
    @classmethod
    def _one_transport(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        if len({TritonUrl.parse(url).is_http for url in urls}) > 1:
            raise ValueError("replicas are all gRPC (host:port) or all HTTP, but [models.NAME] may differ")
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
                raise ValueError(f"cannot send header {name!r}: keep to printable ASCII on one line")
        return headers

    @model_validator(mode="after")
    def _whole_identity(self) -> Self:
        if (self.triton_cert_file is None) != (self.triton_key_file is None):
            raise ValueError("mutual TLS needs both triton_cert_file and triton_key_file")
        if self.trim and not self.pad:
            raise ValueError("trim cuts off what pad has added, so set pad too")
        if self.processor_args and not self.processor:
            raise ValueError("processor_args needs a processor")
        return self


class WorkerSettings(ClientSettings, ModelSettings):
    """The whole top level of the TOML file. A new field also goes into the clients' `WORKER_KEYS`."""

    model_config = ClientSettings.model_config

    pool: Literal["threads", "prefork"] = "threads"
    concurrency: PositiveInt = 8
    lease_seconds: Annotated[float, Field(ge=1, le=3600)] = 10
    log_format: Literal["text", "json"] = "text"
    models: dict[str, ModelSettings] = {}

    @model_validator(mode="after")
    def _names_are_clear(self) -> Self:
        if misplaced := sorted(name for name in _ONE_NAME_ONLY if getattr(self, name)):
            raise ValueError(f"{misplaced[0]} concerns one model: put it under [models.NAME]")
        for name in self.models:
            if (target := self.triton_name(name)) != (further := self.triton_name(target)):
                raise ValueError(
                    f"[models.{name}] has triton_model {target!r}, which is itself a name for {further!r}: "
                    "give Triton's own name"
                )
        return self

    def triton_name(self, model: str) -> str:
        """Returns Triton's name for the model that jobs call `model`."""
        return (self.models[model].triton_model or model) if model in self.models else model

    @model_validator(mode="after")
    def _tls_needs_https(self) -> Self:
        """A model's own `http://` may lie over the top level's TLS, but no table's own TLS is ignored."""
        tables: dict[str, ModelSettings] = {"": self, **self.models}
        for name, table in tables.items():
            urls = self.of_model(name).triton_url
            asked = [field for field in _TLS_FIELDS if getattr(table, field)]
            if asked and any(TritonUrl.parse(url).scheme == "http" for url in urls):
                field = f"models.{name}.{asked[0]}" if name else asked[0]
                raise ValueError(f"{field} asks for TLS, but triton_url begins with http://: write https://")
        return self

    def of_model(self, model: str) -> ModelSettings:
        """Returns the top-level values, overridden by its `triton_model`'s table and then by its own."""
        return self.model_copy(update=self._table(model)) if model in self.models else self

    def _table(self, model: str) -> dict[str, Any]:
        own = self.models[model]
        values = {name: getattr(own, name) for name in own.model_fields_set}
        if base := self.models.get(own.triton_model or ""):
            return {name: getattr(base, name) for name in base.model_fields_set - _ONE_NAME_ONLY} | values
        return values

    def declared_batch_size(self, model: str) -> int | None:
        """Only a model's own table can declare that its axis 0 is rows. The top-level value is just a cap."""
        return self._table(model).get("batch_size") if model in self.models else None
