from contextlib import closing

import pytest

from fanout_core.providers.economy.protocol import Protocol
from tests.economy.app import QUICK, Asker
from tests.support.batch_vendor import BatchVendor

both = pytest.mark.parametrize("protocol", ["openai", "anthropic"])


@pytest.fixture
def protocol():
    return "openai"


@pytest.fixture
def shop(monkeypatch):
    monkeypatch.setattr(Protocol, "shows_within", 0.3)  # The mock lists a batch at once.
    with closing(BatchVendor()) as shop:
        yield shop


@pytest.fixture
def asker(app, shop, protocol):
    return lambda **options: Asker(app, shop.url, protocol, **options)


@pytest.fixture
def ask(asker):
    return asker()


@pytest.fixture
def work(app, ask):
    return app.job("work", retries=0, **QUICK)(lambda item, ctx: ask(item.data))


def run(job, items, **options):
    return job.run(items, progress=False, **{"economy": True} | options)


def prompts(shop):
    """Those that were paid for."""
    return sorted(asked.prompt.removeprefix("Q:") for asked in shop.vendor.answered)


def calls_out(task):
    waiting = task.waiting()
    return sum(batch.calls for batch in waiting.batches if batch.id) if waiting else 0
