"""The panels and alerts about money, on a real Prometheus. The provider is a local mock, so no pod runs."""

import re
from contextlib import closing

import pytest

from tests.cluster.namespace import until
from tests.cluster.prometheus import QUERIES, free_port, scraping
from tests.support.batch_vendor import BatchVendor
from tests.support.vendor import PRICE
from tests.watching.support import start_server

pytestmark = pytest.mark.timeout(900)


def test_the_panels_show_what_was_paid_and_what_is_out(given, fleet, tmp_path):
    queries = [(title, query) for title, query in QUERIES if re.search("fanout_(spent|provider|economy)_", query)]
    assert len(queries) >= 10
    with closing(BatchVendor()) as shop:
        shop.held = lambda batch: True
        app = {"FANOUT_APP": "tests.economy.app:app", "BATCH_VENDOR": shop.url, "BATCH_PROTOCOL": "openai"}
        fleet.worker("--port", port := free_port(), **app)
        targets = [f"127.0.0.1:{port}", start_server(fleet, **app)[1].removeprefix("http://").rstrip("/")]
        config = {"job_name": "local", "static_configs": [{"targets": targets, "labels": {"namespace": "here"}}]}
        with scraping(config, "here", tmp_path) as prometheus:

            def shown():
                return {title: prometheus.numbers(query) for title, query in queries}

            fleet.client.submit("work", range(3), economy=True)
            for paid in (5, 10):  # A rate needs two samples that differ.
                assert fleet.client.submit("work", range(paid, paid + 5)).wait(120).succeeded == 5
                until(lambda paid=paid: pytest.approx(paid * float(PRICE)) in shown()["Spent in all"])
            # Each of these queries gives 0 when it finds nothing.
            until(lambda: all(any(prometheus.numbers(query)) for _, query in queries))
            until(lambda: [shown()[title] for title in ("Calls per minute", "Calls out")] == [[2], [3]])

            fleet.query("UPDATE fanout.provider_order SET created_at = created_at - interval '27 hours'")
            fleet.query("UPDATE fanout.job_spending SET amount = amount + 150 WHERE name = 'usd'")
            alerts = {"FanoutBatchOverdue", "FanoutSpendingHigh"}
            until(lambda: alerts <= {rule["name"] for rule in prometheus.rules() if rule["state"] != "inactive"})
