"""Limits, steps and turns, with real workers."""

import signal
import time

import pytest

from fanout_core.api import operating
from tests.sharing.watching import limit, outcome, wait_for_line
from tests.support.llm import MockLLM, refusal
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_four_workers_share_a_rate_a_429_and_a_concurrency(fleet):
    fleet.workers(4, threads=3, RATE="10/second", CONCURRENCY=20)
    app = fleet.client
    operating.set_limit(app, "api", concurrency=0)

    with MockLLM(key="", rate=10) as mock:
        task = app.submit("caller", range(40), params={"url": mock.url})
        wait_for_line(app, running=0, waiting=12)
        opened_at = time.monotonic()
        operating.reset_limit(app, "api")
        assert outcome(task.wait(60)) == ("completed", 40, 0, 0)
    # A busy machine can delay a request into its neighbours' second, but can never bring one forward.
    assert all(request.time >= opened_at + count / 10 for count, request in enumerate(mock.requests))
    assert len({line["worker"] for line in fleet.notes("start")}) == 4

    # With one permit no other call is in flight at the 429, so every later one must wait.
    operating.set_limit(app, "api", concurrency=0, rate=None)
    with MockLLM(key="") as mock:
        mock.script.append(refusal(429, retry_after=2))
        task = app.submit("caller", range(12), params={"url": mock.url})
        wait_for_line(app, running=0, waiting=12)
        operating.set_limit(app, "api", concurrency=1)
        assert outcome(task.wait(60)) == ("completed", 12, 0, 0)
    refused, *later = mock.requests
    assert len(later) == 12
    assert min(request.time for request in later) >= refused.time + 2

    operating.set_limit(app, "api", concurrency=3)
    with MockLLM(key="", seconds=0.3) as mock:
        assert app.submit("caller", range(18), params={"url": mock.url}).wait(60).succeeded == 18
    assert max(request.running for request in mock.requests) == 3


@pytest.mark.slow
def test_a_permit_comes_back_from_a_killed_process_and_from_a_killed_worker(fleet):
    options = {"CONCURRENCY": 1, "FANOUT_LEASE": 3}
    first = fleet.worker(**options)
    holder = fleet.client.submit("limited", [{"gate": "go"}])
    fleet.wait_for_notes("enter")
    [process] = first.children()
    process.kill()
    fleet.wait_for_notes("enter", 2)

    fleet.worker(**options)
    others = fleet.client.submit("limited", range(12))
    wait_for_line(fleet.client, running=1, waiting=12)
    assert len(fleet.notes("enter")) == 2
    first.signal_all(signal.SIGKILL)
    fleet.open("go")

    assert (holder.wait(60).succeeded, others.wait(60).succeeded) == (1, 12)
    assert {item.attempts for task in (holder, others) for item in task.items()} == {1}
    wait_for_line(fleet.client, running=0, waiting=0)


def test_a_step_outlives_a_crash(fleet):
    fleet.worker()
    task = fleet.client.submit("crasher", ["paper"])
    assert task.wait(60).succeeded == 1
    [paid] = fleet.notes("paid")
    assert len(fleet.notes("start")) == 2
    assert next(task.items()).result == {"answer": 42, "idempotency_key": paid["idempotency_key"]}


@pytest.mark.slow
def test_a_drain_hands_waiters_back_and_lets_the_holder_finish(fleet):
    worker = fleet.worker(CONCURRENCY=1)
    task = fleet.client.submit("limited", [{"gate": "go"}] * 4)
    wait_for_line(fleet.client, running=1, waiting=3)
    worker.process.terminate()
    wait_until(lambda: limit(fleet.client).waiting == 0 and len(fleet.notes("end")) == 3)
    fleet.open("go")
    assert worker.wait() == 0
    assert sorted((item.state, item.attempts, item.error) for item in task.items()) == [
        *[("pending", 0, None)] * 3,
        ("succeeded", 1, None),
    ]
