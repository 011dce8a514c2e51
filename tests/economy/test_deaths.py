"""A worker is killed at each stage of an order. No batch is ordered twice, and no answer is lost."""

import signal
import threading

import pytest

from tests.economy.conftest import both, prompts
from tests.support.batch_vendor import HANG_UP
from tests.support.results import results
from tests.support.vendor import PRICE

# Whether the provider has acted on it by then, and the request at which the worker dies.
STAGES = [
    ("before", lambda method, path: method == "POST" and path.endswith("/batches")),
    ("after", lambda method, path: method == "POST" and path.endswith("/batches")),
    ("after", lambda method, path: path.endswith(("/content", "/results"))),
    ("before", lambda method, path: method == "DELETE"),
]
UPLOAD = ("after", lambda method, path: method == "POST" and path.endswith("/files"))


@pytest.mark.slow
@pytest.mark.timeout(300)
@both
def test_a_worker_is_killed_before_during_and_after_the_order_and_while_it_collects(fleet, shop, protocol):
    fleet.environment |= {"FANOUT_APP": "tests.economy.app:app", "FANOUT_LEASE": "2"}
    fleet.environment |= {"BATCH_VENDOR": shop.url, "BATCH_PROTOCOL": protocol}
    stages = [UPLOAD] * (protocol == "openai") + STAGES
    killed = threading.Semaphore(0)

    def at(now):
        def kill(method, path):
            if not (stages and stages[0][0] == now and stages[0][1](method, path)):
                return None
            stages.pop(0)
            worker.signal_all(signal.SIGKILL)
            killed.release()
            return HANG_UP

        return kill

    shop.before, shop.after, deaths = at("before"), at("after"), len(stages)
    worker = fleet.worker()
    task = fleet.client.submit("work", range(10), economy=True)
    for _ in range(deaths):
        assert killed.acquire(timeout=90), fleet.output()
        worker = fleet.worker(ready=False)
    status = task.wait(90)
    assert results(task) == prompts(shop) == list("0123456789")
    assert (shop.sizes, shop.plain, shop.leftovers, status.spent["usd"]) == ([10], [], [], 10 * PRICE / 2)
