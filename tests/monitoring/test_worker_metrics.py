"""A real worker's /metrics."""

import os
import signal

import pytest

from tests.support.addresses import reserved_port
from tests.support.metrics import scrape
from tests.support.waiting import wait_until

# Each start costs about a second of CPU, so only `make test-cluster` asks for 200.
RESTARTS = int(os.environ.get("FANOUT_TEST_RESTARTS", 8))


@pytest.fixture
def port():
    with reserved_port() as port:
        yield port


@pytest.fixture
def running(fleet, port):
    return fleet.worker("--port", port, "--queues", "capped", FANOUT_APP="tests.monitoring.app:app", TIMEOUT=0.1)


def wait_for(port, expected):
    def shown():
        metrics = scrape(port)
        return {name: metrics.get(name) for name in expected}

    wait_until(lambda: shown() == expected, message=shown)


def test_series_start_at_zero_and_count_each_run(fleet, running, port):
    at_start = scrape(port)
    assert not any(value for name, value in at_start.items() if "settle" not in name)
    assert not any("open" in name or "manager" in name or "on_finish" in name for name in at_start)

    fleet.client.submit("capped", [{"sleep": 0.3}, {"fail_times": 2}, {"permanent": "no"}]).wait(60)
    fleet.client.submit("limited", range(5)).wait(60)
    wait_for(
        port,
        {
            "fanout_outcomes_total{job_name=capped,outcome=succeeded,queue=capped}": 2,
            "fanout_outcomes_total{job_name=capped,outcome=failed,queue=capped}": 1,
            "fanout_outcomes_total{job_name=limited,outcome=succeeded,queue=capped}": 5,
            "fanout_retries_total{job_name=capped,queue=capped}": 2,
            "fanout_handler_seconds_count{job_name=capped,queue=capped}": 5,
            "fanout_queue_wait_seconds_count{queue=capped}": 10,
            "fanout_limit_wait_seconds_count{limit=api}": 5,
        },
    )
    metrics = scrape(port)
    assert metrics["fanout_handler_seconds_sum{job_name=capped,queue=capped}"] >= 0.3
    assert metrics["fanout_handler_seconds_bucket{job_name=capped,le=0.25,queue=capped}"] <= 4
    assert metrics["fanout_settle_seconds_count"] > 0
    assert metrics.keys() == at_start.keys()


@pytest.mark.slow
def test_runs_that_the_supervisor_ends_are_counted(fleet, running, port):
    assert fleet.client.submit("hasty", [{"sleep": 600}]).wait(90).failed == 1
    wait_for(
        port,
        {
            "fanout_process_deaths_total{cause=hung}": 2,
            "fanout_retries_total{job_name=hasty,queue=capped}": 1,
            "fanout_outcomes_total{job_name=hasty,outcome=failed,queue=capped}": 1,
        },
    )


@pytest.mark.slow
@pytest.mark.timeout(180 + 5 * RESTARTS)
def test_restarts_neither_grow_the_metrics_nor_lower_a_counter(fleet, running, port):
    before = scrape(port)
    for restart in range(1, RESTARTS + 1):
        fleet.client.submit("limited", [restart]).wait(60)
        wait_for(port, {"fanout_outcomes_total{job_name=limited,outcome=succeeded,queue=capped}": restart})
        [process] = running.children()
        process.send_signal(signal.SIGKILL)
        wait_for(port, {"fanout_process_deaths_total{cause=crashed}": restart})
        after = scrape(port)
        assert after.keys() == before.keys()
        assert [name for name in before if after[name] < before[name]] == []
        before = after
