"""Plain SDK code for either protocol, and an app of it for real workers."""

import json
import os

from fanout_core import Fanout
from fanout_core.providers.economy.protocol import Protocol
from tests.support.vendor import KEY, MODEL, PRICES

QUICK = {"backoff": 0.01}
SHOWS_WITHIN = Protocol.shows_within


class Asker:
    def __init__(self, app, url, protocol, /, **options):
        self.protocol, base = protocol, url + "/v1" * (protocol == "openai")
        self.provider = app.provider("llm", **{"prices": PRICES, "url": base, "api_key": KEY} | options)
        if protocol == "openai":
            from openai import AsyncOpenAI as AsyncSDK
            from openai import OpenAI as SDK
        else:
            from anthropic import Anthropic as SDK
            from anthropic import AsyncAnthropic as AsyncSDK
        self.client = SDK(http_client=self.provider.client(), base_url=base, api_key=KEY)
        self.aclient = AsyncSDK(http_client=self.provider.async_client(), base_url=base, api_key=KEY)

    def __call__(self, prompt, **options):
        """The prompt, as the answer repeats it."""
        return self._read(self._create(self.client, prompt, options))

    async def later(self, prompt, **options):
        return self._read(await self._create(self.aclient, prompt, options))

    def _create(self, client, prompt, options):
        api = client.chat.completions if self.protocol == "openai" else client.messages
        messages = [{"role": "user", "content": f"Q:{prompt}"}]
        return api.create(**{"model": MODEL, "max_tokens": 200, "messages": messages} | options)

    def _read(self, answer):
        text = answer.choices[0].message.content if self.protocol == "openai" else answer.content[0].text
        return json.loads(text)["prompt"].removeprefix("Q:")


if "BATCH_VENDOR" in os.environ:
    Protocol.shows_within = 1.5
    app = Fanout()
    ask = Asker(app, os.environ["BATCH_VENDOR"], os.environ["BATCH_PROTOCOL"])
    app.job("work", retries=0, backoff=0.05)(lambda item, ctx: ask(item.data))
