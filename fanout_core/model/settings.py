"""Settings, read from FANOUT_* environment variables."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from fanout_core.model.errors import InvalidInput
from fanout_core.model.parsing import MAX_INTEGER, Rate, parse_size

DEFAULT_APP = "fanout_workers:app"
MOST_UPLOAD_FILES = 100_000


def _checked_rate(text: str) -> str:
    Rate.parse(text)
    return text


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Concurrency = Annotated[int, Field(ge=1, le=MAX_INTEGER)]
Size = Annotated[int, BeforeValidator(parse_size)]


class LimitSetting(BaseModel):
    """A field that is left out keeps the code's value, and null removes the bound."""

    model_config = ConfigDict(extra="forbid")

    concurrency: Concurrency | None = None
    rate: Annotated[str, AfterValidator(_checked_rate)] | None = None


class Settings(BaseSettings):
    """Each field is the variable FANOUT_<NAME>. Durations are seconds."""

    model_config = SettingsConfigDict(env_prefix="FANOUT_", env_ignore_empty=True)

    database_url: SecretStr | None = None
    listen_url: SecretStr | None = None
    # A serverless database takes up to 15 s to wake, or twice that after a long sleep.
    database_wait: float = Field(default=45, ge=0, le=86400)
    api_token: SecretStr | None = None
    read_token: SecretStr | None = None
    caps: dict[str, Concurrency | None] = {}
    limits: dict[str, LimitSetting] = {}
    lease: float = Field(default=10, ge=1, le=3600)
    # As long as OpenAI's and Anthropic's clients wait for an answer. A call that is cut off is paid for again.
    grace: float = Field(default=600, ge=0, le=86400)
    max_items_per_process: int | None = Field(default=None, ge=1)
    max_memory_per_process: Size | None = None
    documents_root: str | None = Field(default=None, repr=False)  # A mistaken URL may hold a password.
    uploads: str | None = None
    upload_max_files: int = Field(default=10_000, ge=1, le=MOST_UPLOAD_FILES)
    upload_max_file_size: Size = 10**9
    upload_max_size: Size = 20 * 10**9
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = "info"
    log_format: Literal["auto", "json", "console"] = "auto"


def load_settings() -> Settings:
    """Read the environment, or raise InvalidInput that names the variable and never shows a secret."""
    try:
        return Settings()
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        name, *path = map(str, first["loc"])
        raise InvalidInput(f"{'.'.join([f'FANOUT_{name.upper()}', *path])}: {first['msg']}") from None
    except SettingsError as error:
        raise InvalidInput(f"FANOUT_CAPS and FANOUT_LIMITS must be JSON objects: {error}") from None
