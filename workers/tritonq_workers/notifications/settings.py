"""The `[webhooks]` and `[on_done]` tables."""

import base64
import re
from typing import Annotated, Any, ClassVar

from pydantic import Field, FilePath, NonNegativeInt, SecretStr, field_validator
from pydantic_settings import NoDecode, SettingsConfigDict

from tritonq.core.backoff import backoff
from tritonq.core.settings import CommaList, Section
from tritonq_workers.notifications.targets import AllowList

_SHORTEST_KEY = 24
_UpToAWeek = Annotated[float, Field(gt=0, le=7 * 86400)]


class DeliverySettings(Section):
    """The defaults keep trying for about a day."""

    timeout: _UpToAWeek = 15
    retries: NonNegativeInt = 40
    backoff_base: _UpToAWeek = 5
    backoff_cap: _UpToAWeek = 3600

    def retry_delay(self, attempt: int, retry_after: float) -> float:
        """Returns the seconds until the next attempt. A receiver may ask for more, up to the cap."""
        return max(backoff(attempt, self.backoff_base, self.backoff_cap), min(retry_after, self.backoff_cap))


class WebhookSettings(DeliverySettings):
    model_config = SettingsConfigDict(env_prefix="TRITONQ_WEBHOOKS_")
    table: ClassVar[str | None] = "webhooks"

    secret: Annotated[tuple[SecretStr, ...], NoDecode] = ()
    allow: CommaList = ()
    ca_file: FilePath | None = None

    @field_validator("secret", mode="before")
    @classmethod
    def _one_or_several(cls, given: object) -> object:
        return given.replace(",", " ").split() if isinstance(given, str) else given

    @field_validator("secret")
    @classmethod
    def _strong(cls, secrets: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
        if any(len(signing_key(secret)) < _SHORTEST_KEY for secret in secrets):
            raise ValueError(
                f"a secret is whsec_ and {_SHORTEST_KEY} or more random bytes in base64: make one with "
                "`echo whsec_$(openssl rand -base64 32)`"
            )
        return secrets

    @field_validator("allow")
    @classmethod
    def _parsable(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        AllowList(entries)
        return entries


class OnDoneSettings(DeliverySettings):
    model_config = SettingsConfigDict(env_prefix="TRITONQ_ON_DONE_")
    table: ClassVar[str | None] = "on_done"

    broker_url: SecretStr | None = None
    celery: dict[str, Any] = Field(default={}, repr=False)

    @field_validator("broker_url")
    @classmethod
    def _has_scheme(cls, url: SecretStr | None) -> SecretStr | None:
        # Celery would take anything else for the name of an AMQP host.
        if url is not None and not re.match(r"[\w+]+://", url.get_secret_value()):
            raise ValueError("give your Celery app's broker URL, such as redis://host:6379/0")
        return url


def signing_key(secret: SecretStr) -> bytes:
    """Returns the decoded secret, or no bytes if it is not base64."""
    encoded = secret.get_secret_value().removeprefix("whsec_").rstrip("=")
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        return b""
