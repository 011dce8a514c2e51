"""Twenty seconds of each kind of trouble, on a real worker and database. test_simulated.py has the hours."""

import random
import time

import pytest

from tests.limits.provider import HttpError, Provider
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

SECONDS = 20


def play(app, start, provider, share=0, status=None, latency=0):
    """Returns the statuses of the calls in the first SECONDS."""
    dice = random.Random(0)

    @app.job("ask", retries=20)
    def ask(item, ctx):
        with ctx.limit("api"):
            provider.call(item.key, HttpError(status) if dice.random() < share else None)
            time.sleep(latency)

    start()
    task = ask.submit(range(5000))
    wait_until(lambda: provider.calls and provider.calls[-1][0] > provider.calls[0][0] + SECONDS, timeout=60)
    task.cancel()
    assert task.status().failed == 0
    return [status for at, _, status in provider.calls[:] if at < provider.calls[0][0] + SECONDS]


@pytest.mark.parametrize(("share", "kept"), [(0.05, 0.85), (0.3, 0.6)])
def test_429s_at_random(app, start, share, kept):
    app.limit("api", rate="53/second")  # With the margin, that is 50.
    assert play(app, start, Provider(), share, 429).count(200) >= kept * 50 * SECONDS


def test_500s_at_random(app, start):
    app.limit("api", concurrency=5)
    assert play(app, start, Provider(), 0.3, 500, latency=0.2).count(200) >= 0.8 * 25 * SECONDS


def test_an_allowance_that_nobody_declared(app, start):
    app.limit("api")
    statuses = play(app, start, Provider(rate=30, header=False))
    assert statuses.count(200) >= 0.9 * 30 * SECONDS
    assert statuses.count(429) < 0.15 * len(statuses)
