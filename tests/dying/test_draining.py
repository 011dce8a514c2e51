"""SIGTERM and Ctrl-C."""

import json
import shlex
import signal
import time

import pytest
from dramatiq.worker import _WorkerThread

from fanout_core.supervisor.inline import inline_worker
from tests.dying.checks import (
    ENDLESS_LEASE,
    assert_all_succeed_with_no_retry,
    claims,
    runs,
    setbacks,
)
from tests.support.processes import is_running
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


def test_a_drain_starts_nothing_and_finishes_what_is_running(fleet):
    worker = fleet.worker(threads=2, FANOUT_GRACE=120)
    task = fleet.client.submit("capped", [{"gate": "go"}] * 6)
    fleet.wait_for_notes("start", 2)

    worker.process.terminate()
    worker.wait_for_log("worker_draining")
    fleet.open("go")

    assert worker.wait() == 0
    assert [record.state for record in task.items()] == ["succeeded"] * 2 + ["pending"] * 4
    assert len(fleet.notes("start")) == 2
    assert (claims(fleet), fleet.query("SELECT id FROM fanout.worker")) == (0, [])


def test_a_drain_hands_back_free_what_outlasts_its_grace(fleet):
    worker = fleet.worker(FANOUT_GRACE=0.5, FANOUT_LEASE=ENDLESS_LEASE)
    task = fleet.client.submit("rough", [{"do": "socket", "once": True}, {"do": "gil", "once": True, "neighbours": 1}])
    first, _ = fleet.wait_for_notes("start", 2)
    wait_until(lambda: len(list(fleet.folder.glob("once-*"))) == 2)

    assert worker.terminate() == 0
    assert (claims(fleet), is_running(first["pid"])) == (0, False)

    fleet.worker()
    assert_all_succeed_with_no_retry(fleet, task, 2)
    assert (runs(fleet, task), setbacks(fleet, task)) == ({"0": 2, "1": 2}, [])


def finish_one_item_in_an_outage(fleet, proxy, **environment):
    """Returns a draining worker, and the task whose one outcome it cannot write."""
    worker = fleet.worker(FANOUT_DATABASE_URL=proxy.url, **environment)
    task = fleet.client.submit("capped", [{"gate": "go"}])
    fleet.wait_for_notes("start")
    proxy.refuse()
    proxy.drop()
    fleet.open("go")
    fleet.wait_for_notes("end")
    worker.process.terminate()
    worker.wait_for_log("worker_draining")
    return worker, task


@pytest.mark.slow
def test_a_drain_waits_for_the_database_to_take_its_outcomes(fleet):
    with Proxy(fleet.url) as proxy:
        worker, task = finish_one_item_in_an_outage(fleet, proxy, FANOUT_GRACE=120)
        worker.wait_for_log("waiting_for_database")
        proxy.resume()

        assert worker.wait() == 0
    assert task.status().succeeded == 1


@pytest.mark.slow
def test_an_outcome_still_unwritten_at_the_end_of_the_grace_costs_a_run_and_no_retry(fleet):
    with Proxy(fleet.url) as proxy:
        worker, task = finish_one_item_in_an_outage(fleet, proxy, FANOUT_GRACE=0.5, FANOUT_LEASE=1)
        assert worker.wait() == 0

    fleet.worker()
    assert_all_succeed_with_no_retry(fleet, task, 1)
    assert runs(fleet, task) == {"0": 2}


def start_batch(fleet, **environment):
    """`fanout run` on six items, two of which are running when this returns."""
    (fleet.folder / "items.jsonl").write_text('{"gate": "go"}\n' * 6)
    arguments = ["--items", "items.jsonl", "--out", "my results.jsonl", "--processes", 1, "--threads", 2]
    batch = fleet.start("run", "capped", *arguments, FANOUT_GRACE=120, **environment)
    fleet.wait_for_notes("start", 2)
    return batch


def interrupt(batch):
    batch.signal_all(signal.SIGINT)
    wait_until(lambda: "Stopping" in batch.stderr, message=lambda: batch.stderr)


def resume_command(batch):
    assert batch.wait() == 130
    assert "Traceback" not in batch.stderr
    program, *arguments = shlex.split(batch.stderr.splitlines()[-1])
    assert program == "fanout"
    return arguments


@pytest.mark.slow
@pytest.mark.parametrize("environment", [{}, {"FANOUT_DATABASE_URL": None}], ids=["shared", "embedded"])
def test_ctrl_c_drains_a_run_and_the_printed_command_resumes_it(fleet, environment):
    batch = start_batch(fleet, **environment)

    interrupt(batch)
    fleet.open("go")
    arguments = resume_command(batch)
    assert len(fleet.notes("start")) == len(fleet.notes("end")) == 2

    assert fleet.run(*arguments, FANOUT_APP=None, **environment).returncode == 0
    results = map(json.loads, (fleet.folder / "my results.jsonl").read_text().splitlines())
    assert [(result["state"], result["attempts"]) for result in results] == [("succeeded", 1)] * 6
    assert len(fleet.notes("start")) == 6


@pytest.mark.slow
def test_a_second_ctrl_c_hands_running_items_back_at_once(fleet):
    batch = start_batch(fleet)

    interrupt(batch)
    batch.signal_all(signal.SIGINT)

    assert "--task" in resume_command(batch)
    assert (claims(fleet), fleet.notes("end")) == (0, [])
    assert fleet.query("SELECT max(attempt), count(crowd) FROM fanout.queue") == [(1, 0)]


@pytest.mark.slow
def test_ctrl_c_in_an_outage_still_prints_the_command(fleet):
    with Proxy(fleet.url) as proxy:
        batch = start_batch(fleet, FANOUT_DATABASE_URL=proxy.url)
        proxy.refuse()
        proxy.drop()

        interrupt(batch)
        batch.signal_all(signal.SIGINT)

        assert "--task" in resume_command(batch)


def test_a_worker_that_is_stopped_as_it_starts_leaves_no_thread_running(app, monkeypatch):
    threads, run = [], _WorkerThread.run

    def run_late(thread):
        threads.append(thread)
        time.sleep(0.2)  # As on a busy machine.
        run(thread)

    monkeypatch.setattr(_WorkerThread, "run", run_late)
    app.job("idle")(lambda item, ctx: None)

    with inline_worker(app, threads=2):
        pass

    assert [thread.is_alive() for thread in threads] == [False, False]
