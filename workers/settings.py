"""What the operator sets in a worker's environment for `extract_documents`."""

import re
from base64 import b64encode
from contextlib import suppress
from decimal import Decimal
from typing import Any, Literal
from urllib.parse import unquote_to_bytes

from pydantic import Field, HttpUrl, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from fanout_core import PermanentError

# For how long a document's text and the answers about it are reused.
CACHE_SECONDS = 30 * 86400
# Enough for any provider's explanation; a proxy's error page is cut.
_MAX_QUOTED_CHARACTERS = 300
_SHORTEST_SECRET = 7


class Settings(BaseSettings):
    """Each field is read from FANOUT_ and its name in capitals. An empty variable counts as unset."""

    model_config = SettingsConfigDict(
        env_prefix="FANOUT_", env_ignore_empty=True, hide_input_in_errors=True, frozen=True
    )

    # The URL can hold a password.
    llm_url: HttpUrl | None = Field(default=None, repr=False)
    llm_api_key: SecretStr = SecretStr("")
    # Providers retire their models, so any default would one day stop working.
    llm_model: str = ""
    # Seconds: by default enough for a server that takes the limit's five calls one at a time, as Ollama does.
    llm_timeout: float = Field(default=600, gt=0, le=1800)
    # About 25,000 tokens of English, which leaves room for the answer in a context window of 32,000.
    llm_max_characters: int = Field(default=100_000, gt=0)
    # A reasoning model's thoughts count too.
    llm_max_output_tokens: int = Field(default=8192, gt=0)
    llm_format: Literal["json_schema", "json_object", "text"] = "json_schema"
    # US dollars for a million tokens.
    llm_input_price: Decimal | None = Field(default=None, ge=0, le=10**6)
    llm_output_price: Decimal | None = Field(default=None, ge=0, le=10**6)

    @field_validator("llm_api_key")
    @classmethod
    def _fit_for_a_header(cls, key: SecretStr) -> SecretStr:
        # A key read from a file often ends in a newline, and HTTP clients quote a header that they refuse.
        key = SecretStr(key.get_secret_value().strip())
        if not re.fullmatch("[!-~]*", key.get_secret_value()):
            raise ValueError("a key is ASCII, with no spaces or line breaks")
        return key

    def require_llm(self) -> None:
        """Raise unless a URL and a model are set. With no default, no document leaves unasked."""
        given = {"FANOUT_LLM_URL": self.llm_url, "FANOUT_LLM_MODEL": self.llm_model.strip()}
        if missing := " and ".join(name for name, value in given.items() if not value):
            raise PermanentError(f"the param fields needs an LLM: set {missing} on the workers, or leave fields out")

    @property
    def llm_server(self) -> str:
        """The URL without its secrets, which can change while the answers stay the same."""
        return f"{self.llm_url.host}:{self.llm_url.port}{self.llm_url.path}" if self.llm_url else ""

    @property
    def llm_base_url(self) -> str:
        """The URL as an SDK's `base_url`, or "" if there is none."""
        address, mark, query = str(self.llm_url or "").partition("#")[0].partition("?")
        return address.rstrip("/").removesuffix("/chat/completions") + mark + query

    @property
    def prices(self) -> dict[str, dict[str, Decimal]]:
        """The provider's `prices`. With none, the model has the price in the public list."""
        given = {"input": self.llm_input_price, "output": self.llm_output_price}
        if all(price is None for price in given.values()):
            return {}
        return {self.llm_model: {kind: price or Decimal(0) for kind, price in given.items()}}

    def cost(self, tokens_in: int, tokens_out: int) -> dict[str, Decimal]:
        """What to spend for a call whose server reports no usage: its `tokens`, and its `usd` if a price is set."""
        cost = {"tokens": Decimal(tokens_in + tokens_out)}
        for price in self.prices.values():
            cost["usd"] = (tokens_in * price["input"] + tokens_out * price["output"]) / 10**6
        return cost

    def quote(self, said: object) -> str:
        """A server's words on one short line, without the secrets that some servers repeat."""
        text = str(said)
        for secret in self._secrets():
            text = text.replace(secret, "***")
        return " ".join(text.split())[:_MAX_QUOTED_CHARACTERS]

    def without_secrets(self, body: bytes) -> bytes:
        """The same for an error's body, which is still to be parsed. So a placeholder such as "x" is left in it."""
        for secret in self._secrets():
            body = body.replace(secret.encode(), b"***") if len(secret) >= _SHORTEST_SECRET else body
        return body

    def _secrets(self) -> list[str]:
        url = self.llm_url
        secrets = [self.llm_api_key.get_secret_value(), url.query if url else None]
        if url and url.password:
            secrets += [b64encode(unquote_to_bytes(f"{url.username or ''}:{url.password}")).decode(), url.password]
        return [secret for secret in secrets if secret]


def provider_options() -> dict[str, Any]:
    """What the app declares its provider with. A bad setting is for an item to report, and must not stop an import."""
    options: dict[str, Any] = {"api_key": lambda: read_settings().llm_api_key.get_secret_value()}
    with suppress(PermanentError):
        settings = read_settings()
        options |= {"url": settings.llm_base_url or None, "prices": settings.prices}
    return options


def read_settings() -> Settings:
    """The settings in the environment now. A bad one is a PermanentError that names it and never shows its value."""
    try:
        return Settings()
    except ValidationError as error:
        first = error.errors()[0]
        raise PermanentError(f"FANOUT_{str(first['loc'][0]).upper()} is not valid: {first['msg']}") from None
