"""SIGKILL, from outside and from an item."""

import os
import signal

import psutil
import pytest

from tests.dying.checks import (
    ENDLESS_LEASE,
    PATIENCE,
    assert_all_succeed_with_no_retry,
    assert_each_runs_once,
    backends_waiting_on,
    holding,
    runs,
    setbacks,
)
from tests.support.processes import is_running
from tests.support.waiting import wait_until


def assert_only_its_items_run_again(fleet, task, first_runs, field, value):
    lost = {line["key"] for line in first_runs if line[field] == value}
    assert len(lost) == 2
    assert_all_succeed_with_no_retry(fleet, task, 8)
    assert runs(fleet, task) == {str(key): 1 + (str(key) in lost) for key in range(8)}


def test_a_killed_process_is_replaced_and_its_items_run_again(fleet):
    fleet.worker(processes=2, threads=2, CAP=4, FANOUT_LEASE=ENDLESS_LEASE)
    task = fleet.client.submit("capped", [{"gate": "go"}] * 8)
    first_runs = fleet.wait_for_notes("start", 4)

    os.kill(first_runs[0]["pid"], signal.SIGKILL)
    fleet.wait_for_notes("start", 6)  # Only a new process can start these, and only in the dead one's places.
    fleet.open("go")

    assert_only_its_items_run_again(fleet, task, first_runs, "pid", first_runs[0]["pid"])


@pytest.mark.slow
def test_a_killed_workers_items_run_again_with_default_settings(fleet):
    victim, _ = fleet.workers(2, threads=2, CAP=4)
    task = fleet.client.submit("capped", [{"gate": "go"}] * 8)
    first_runs = fleet.wait_for_notes("start", 4)

    victim.signal_all(signal.SIGKILL)
    # Its peer reclaims them while every one of its own threads is busy.
    wait_until(lambda: len(setbacks(fleet, task)) == 2, timeout=60)
    fleet.open("go")

    assert_only_its_items_run_again(fleet, task, first_runs, "worker", victim.pid)


@pytest.mark.slow
def test_a_manager_killed_while_listing_starts_afresh(fleet):
    fleet.worker()
    task = fleet.client.submit("changing")
    [listing] = fleet.wait_for_notes("listing")
    assert fleet.query("SELECT count(*) > 40 FROM fanout.item") == [(True,)]
    assert fleet.notes("start") == []

    os.kill(listing["pid"], signal.SIGKILL)

    assert_each_runs_once(fleet, task, 40)
    assert [record.key for record in task.items()] == [f"new-{position}" for position in range(40)]


@pytest.mark.slow
def test_a_manager_killed_while_dispatching_carries_on(fleet):
    fleet.query(
        """CREATE FUNCTION hold_up() RETURNS trigger LANGUAGE plpgsql AS
               'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END';
           CREATE TRIGGER hold_up BEFORE INSERT ON fanout.queue
               FOR EACH ROW WHEN (NEW.position = 1500) EXECUTE FUNCTION hold_up()"""
    )
    [process] = fleet.worker(threads=1).children()
    with holding(fleet, "SELECT pg_advisory_xact_lock(1)"):
        task = fleet.client.submit("uncapped", params={"count": 3100})
        wait_until(lambda: backends_waiting_on(fleet, "advisory"))
        assert fleet.query("SELECT count(*) FROM fanout.queue WHERE position >= 0") == [(1000,)]
        process.kill()

    assert_each_runs_once(fleet, task, 3100)
    assert len(fleet.notes("list")) == 1
    assert task.status().result == {"state": "completed", "succeeded": 3100}


@pytest.mark.slow
def test_retries_in_backoff_outlive_their_worker_and_run_when_due(fleet):
    victim = fleet.worker(FANOUT_LEASE=ENDLESS_LEASE)
    task = fleet.client.submit("patient", [{"fail_times": 1}] * 3)
    wait_until(lambda: len(setbacks(fleet, task)) == 3)
    victim.signal_all(signal.SIGKILL)
    [(last_due,)] = fleet.query("SELECT max(due_at) FROM fanout.queue")

    successor = fleet.worker()

    assert task.wait(PATIENCE).succeeded == 3
    assert [line["worker"] for line in fleet.notes("start", attempt=2)] == [successor.pid] * 3
    assert fleet.query("SELECT closed_at >= %s FROM fanout.task", [last_due]) == [(True,)]


def with_neighbours(deed):
    """The neighbours are in flight at the first death for certain, and slow enough to meet later ones."""
    return [{"do": deed, "neighbours": 3}] + [{"do": "sleep", "once": True, "sleep": 0.2}] * 3


def assert_only_the_first_item_failed(task, cause):
    killer, *neighbours = task.items()
    assert (killer.state, killer.attempts) == ("failed", 1)
    assert cause in killer.error
    assert [(record.state, record.attempts) for record in neighbours] == [("succeeded", 1)] * 3


@pytest.mark.slow
def test_an_item_that_kills_its_process_fails_alone(fleet):
    fleet.worker()
    task = fleet.client.submit("rough", with_neighbours("segfault"))

    assert task.wait(PATIENCE).state == "completed"
    assert_only_the_first_item_failed(task, "SIGSEGV")
    assert runs(fleet, task)["0"] == 4


@pytest.mark.slow
def test_an_item_that_kills_its_whole_worker_fails_alone(fleet):
    def start():
        return fleet.worker(processes=2, ready=False, FANOUT_LEASE=1)

    def restart_until_done():
        if pods[-1].process.poll() is not None:
            pods.append(start())
        return task.status().done

    pods = [start()]
    pods[0].wait_for_log("worker_ready")
    task = fleet.client.submit("rough", with_neighbours("kill_worker"))

    wait_until(restart_until_done, timeout=150, message=fleet.output)
    assert_only_the_first_item_failed(task, "its whole worker was lost")
    assert (runs(fleet, task)["0"], len(pods)) == (4, 5)


def test_no_process_outlives_a_killed_supervisor(fleet):
    worker = fleet.worker(processes=2)
    processes = [process.pid for process in worker.children()]
    fleet.client.submit("rough", [{"do": "gil"}])  # That one can run no Python to notice anything.
    fleet.wait_for_notes("start")

    worker.process.kill()

    assert len(processes) == 2
    wait_until(lambda: not any(map(is_running, processes)))


@pytest.mark.slow
def test_a_handlers_subprocesses_end_with_its_process_and_no_others_do(fleet):
    fleet.worker(processes=2, threads=1)
    fleet.client.submit("rough", [{"do": "subprocesses", "once": True, "gate": "never"}] * 2)
    victim, neighbour = fleet.wait_for_notes("spawned", 2)
    started = [psutil.Process(pid) for pid in victim["pids"] + neighbour["pids"]]
    try:
        os.kill(victim["pid"], signal.SIGKILL)

        wait_until(lambda: not any(map(psutil.pid_exists, victim["pids"])))  # Not even as zombies.
        fleet.wait_for_notes("start", 3)
        assert all(map(is_running, neighbour["pids"]))
    finally:
        for process in filter(psutil.Process.is_running, started):
            process.kill()


def test_a_handler_may_end_its_own_forks(fleet):
    [process] = fleet.worker().children()
    task = fleet.client.submit("rough", [{"do": "pool"}])

    assert_each_runs_once(fleet, task, 1)
    later = fleet.client.submit("rough", [{}])
    later.wait(PATIENCE)
    assert [record.result for record in later.items()] == [process.pid]


@pytest.mark.slow
def test_a_job_that_only_new_workers_know_waits_for_one_and_blocks_nothing(fleet):
    old = fleet.worker(ready=False, CAP=1)
    new = fleet.worker(EXTRA_JOB="novel", CAP=1)
    old.wait_for_log("worker_ready")
    assert new.terminate() == 0
    waiting = fleet.client.submit("novel", [{}] * 3, priority=9)

    assert_each_runs_once(fleet, fleet.client.submit("capped", [{}] * 5), 5)
    assert (waiting.status().state, fleet.notes(task=waiting)) == ("pending", [])

    new = fleet.worker(EXTRA_JOB="novel", CAP=1)
    assert_each_runs_once(fleet, waiting, 3)
    assert {line["worker"] for line in fleet.notes(task=waiting)} == {new.pid}
