"""Which requests may share a batch, and which protocol takes them."""

import json
from typing import NamedTuple

from fanout_core.providers.economy.anthropic import Anthropic
from fanout_core.providers.economy.openai import OpenAI
from fanout_core.providers.economy.protocol import Protocol

PROTOCOLS: dict[str | None, type[Protocol]] = {
    endpoint: protocol for protocol in (OpenAI, Anthropic) for endpoint in protocol.endpoints
}


class Kind(NamedTuple):
    provider: str
    endpoint: str
    model: str
    headers: dict[str, str]

    @property
    def protocol(self) -> type[Protocol]:
        return PROTOCOLS[self.endpoint]

    def dump(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def load(cls, text: str) -> "Kind":
        return cls(**json.loads(text))
