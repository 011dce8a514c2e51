"""What the operator sets in a worker's environment for `extract_documents`."""

import re
from base64 import b64encode
from decimal import Decimal
from typing import Literal
from urllib.parse import unquote_to_bytes

from pydantic import Field, HttpUrl, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from fanout_core import PermanentError

# For how long a document's text and the answers about it are reused.
CACHE_SECONDS = 30 * 86400
# Enough for any provider's explanation; a proxy's error page is cut.
_MAX_QUOTED_CHARACTERS = 300


class Settings(BaseSettings):
    """Each field is read from FANOUT_ and its name in capitals. An empty variable counts as unset."""

    model_config = SettingsConfigDict(env_prefix="FANOUT_", env_ignore_empty=True, hide_input_in_errors=True)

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

    def require_llm(self) -> str:
        """The URL in FANOUT_LLM_URL, once a model is named too. With no default, no document leaves unasked."""
        given = {"FANOUT_LLM_URL": self.llm_url, "FANOUT_LLM_MODEL": self.llm_model.strip()}
        if missing := " and ".join(name for name, value in given.items() if not value):
            raise PermanentError(f"the param fields needs an LLM: set {missing} on the workers, or leave fields out")
        return str(self.llm_url)

    @property
    def llm_server(self) -> str:
        """The URL without its secrets, which can change while the answers stay the same."""
        return f"{self.llm_url.host}:{self.llm_url.port}{self.llm_url.path}" if self.llm_url else ""

    def cost(self, tokens_in: int, tokens_out: int) -> dict[str, Decimal]:
        """The `tokens` of a call, and its `usd` if a price is set."""
        cost = {"tokens": Decimal(tokens_in + tokens_out)}
        if self.llm_input_price is not None or self.llm_output_price is not None:
            millionths = tokens_in * (self.llm_input_price or 0) + tokens_out * (self.llm_output_price or 0)
            cost["usd"] = Decimal(millionths) / 10**6
        return cost

    def quote(self, said: object) -> str:
        """A server's words on one short line, without the secrets that some servers repeat."""
        text, url = str(said), self.llm_url
        secrets = [self.llm_api_key.get_secret_value(), url.query if url else None]
        if url and url.password:
            secrets += [b64encode(unquote_to_bytes(f"{url.username or ''}:{url.password}")).decode(), url.password]
        for secret in filter(None, secrets):
            text = text.replace(secret, "***")
        return " ".join(text.split())[:_MAX_QUOTED_CHARACTERS]


def read_settings() -> Settings:
    """The settings in the environment now. A bad one is a PermanentError that names it and never shows its value."""
    try:
        return Settings()
    except ValidationError as error:
        first = error.errors()[0]
        raise PermanentError(f"FANOUT_{str(first['loc'][0]).upper()} is not valid: {first['msg']}") from None
