import json
from contextlib import closing

import pytest
from openai import AsyncOpenAI, OpenAI

from tests.support.vendor import KEY, MODEL, PRICES, Vendor


@pytest.fixture
def vendor():
    with closing(Vendor()) as vendor:
        yield vendor


def run(job, items, **options):
    return job.run(items, progress=False, **options)


class Asker:
    """A provider of the app, with the plain SDK code that a user would write for it."""

    def __init__(self, app, vendor, name="llm", **options):
        self.provider = app.provider(name, **{"prices": PRICES} | options)
        address = {"base_url": f"{vendor.url}/v1", "api_key": KEY}
        self.client = OpenAI(http_client=self.provider.client(), **address)
        self.aclient = AsyncOpenAI(http_client=self.provider.async_client(), **address)

    def text(self, prompt, model=MODEL):
        messages = [{"role": "user", "content": f"Q:{prompt}"}]
        return self.client.chat.completions.create(model=model, messages=messages).choices[0].message.content

    async def atext(self, prompt):
        messages = [{"role": "user", "content": f"Q:{prompt}"}]
        return (await self.aclient.chat.completions.create(model=MODEL, messages=messages)).choices[0].message.content

    def __call__(self, prompt):
        """The answer's number."""
        return json.loads(self.text(prompt))["n"]


@pytest.fixture
def asker(app, vendor):
    return lambda **options: Asker(app, vendor, **options)


@pytest.fixture
def ask(asker):
    return asker()
