from contextlib import closing

import pytest

from fanout_core.providers.economy.protocol import Protocol
from tests.economy.app import Asker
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


def run(job, items, **options):
    return job.run(items, progress=False, **{"economy": True} | options)


def results(task):
    return [item.result for item in task.items()]


def prompts(shop):
    """Those that were paid for."""
    return sorted(asked.prompt.removeprefix("Q:") for asked in shop.vendor.answered)


def calls_out(task):
    waiting = task.waiting()
    return sum(batch.calls for batch in waiting.batches if batch.id) if waiting else 0
