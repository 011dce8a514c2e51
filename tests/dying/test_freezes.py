"""Workers that are slow or frozen, and not dead."""

import fcntl
import os
import random
import signal
import time

import pytest

from tests.dying.checks import (
    ENDLESS_LEASE,
    PATIENCE,
    SHORT_LEASE,
    assert_all_succeed_with_no_retry,
    assert_each_runs_once,
    backends_waiting_on,
    holding,
    reclaimed_workers,
    runs,
    setbacks,
)
from tests.support.processes import is_running
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_an_item_that_lasts_five_leases_or_keeps_the_gil_for_two_runs_once(fleet):
    workers = fleet.workers(2, FANOUT_LEASE=SHORT_LEASE)
    task = fleet.client.submit("rough", [{"sleep": 5 * SHORT_LEASE}, {"do": "gil_for_5_s"}])

    assert_each_runs_once(fleet, task, 2)
    assert [worker.logs("worker_stalled") for worker in workers] == [[], []]
    assert reclaimed_workers(fleet) == 0


def test_a_late_result_from_a_worker_that_was_stopped_past_its_lease_is_dropped(fleet):
    workers = {worker.pid: worker for worker in fleet.workers(2, threads=1, FANOUT_LEASE=SHORT_LEASE)}
    task = fleet.client.submit("rough", [{"do": "own_gate"}])
    [late] = fleet.wait_for_notes("start")
    frozen = workers[late["worker"]]

    frozen.signal_all(signal.SIGSTOP)
    _, owner = fleet.wait_for_notes("start", 2)
    fleet.open(late["pid"])
    frozen.signal_all(signal.SIGCONT)
    # Only the thawed worker is free, and it sends its late result before it claims again.
    assert_each_runs_once(fleet, fleet.client.submit("rough", [{}]), 1)
    assert frozen.logs("lease_lost")
    assert [record.state for record in task.items()] == ["processing"]

    fleet.open(owner["pid"])
    assert_all_succeed_with_no_retry(fleet, task, 1)
    assert [record.result for record in task.items()] == [owner["pid"]]


@pytest.mark.slow
def test_a_stopped_process_is_replaced_and_its_item_handed_back_free(fleet):
    fleet.worker(FANOUT_LEASE=1)
    task = fleet.client.submit("rough", [{"gate": "go"}])
    [first] = fleet.wait_for_notes("start")

    os.kill(first["pid"], signal.SIGSTOP)
    fleet.wait_for_notes("start", 2)
    fleet.open("go")

    assert_all_succeed_with_no_retry(fleet, task, 1)
    assert not is_running(first["pid"])
    assert setbacks(fleet, task) == []


@pytest.mark.slow
def test_others_carry_on_wherever_a_worker_freezes(fleet):
    frozen, _ = fleet.workers(2, threads=4, CAP=20, FANOUT_LEASE=ENDLESS_LEASE)
    task = fleet.client.submit("capped", [{"sleep": 0.002}] * 30_000)
    wait_until(lambda: fleet.notes("end", worker=frozen.pid))
    moments = random.Random(3)

    for _ in range(25):
        time.sleep(moments.uniform(0.005, 0.03))
        frozen.signal_all(signal.SIGSTOP)
        # More than the cap, so they need both the task's row and the queue's lock.
        target = task.status().succeeded + 25
        wait_until(lambda target=target: task.status().succeeded >= target, message=fleet.output)
        frozen.signal_all(signal.SIGCONT)

    task.cancel()
    assert task.wait(PATIENCE).succeeded == len(fleet.notes("start"))
    assert fleet.peak() <= 20


@pytest.mark.slow
def test_a_worker_that_freezes_with_a_large_reply_unread_holds_no_lock(fleet):
    threads = 150  # Their items' data is more than the sockets' buffers hold.
    frozen = fleet.worker(threads=threads, CAP=1000, FANOUT_LEASE=ENDLESS_LEASE)
    large = [{"padding": "x" * 60_000}] * threads
    task = fleet.client.submit("rough", [{"gate": "go"}] * threads + large)
    fleet.wait_for_notes("start", threads)

    with holding(fleet, "SELECT fanout.lock_queue('capped')"):
        fleet.open("go")
        wait_until(lambda: task.status().succeeded == threads and backends_waiting_on(fleet, "advisory"))
        frozen.signal_all(signal.SIGSTOP)
    [stuck] = wait_until(lambda: backends_waiting_on(fleet, "ClientWrite"))

    locks = "SELECT locktype FROM pg_locks WHERE pid = %s AND locktype IN ('advisory', 'transactionid')"
    assert fleet.query(locks, [stuck]) == []
    # Only now: had it found the first items quick, the frozen worker would have prefetched these too.
    task.add([{}] * 10)
    fleet.worker(CAP=1000)
    wait_until(lambda: task.status().succeeded == threads + 10)
    frozen.signal_all(signal.SIGCONT)
    assert_each_runs_once(fleet, task, 2 * threads + 10)


@pytest.mark.slow
def test_what_a_process_prefetched_is_revoked_while_a_handler_keeps_the_gil(fleet):
    fleet.worker(threads=1, CAP=1000, FANOUT_LEASE=SHORT_LEASE)
    with (fleet.folder / "gil").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        task = fleet.client.submit("rough", [{"do": "gil_over_prefetched"}] * 300)
        fleet.wait_for_notes("holding")

        fleet.worker(CAP=1000, FANOUT_LEASE=SHORT_LEASE)
        wait_until(lambda: len(runs(fleet, task)) == 300)
        assert not task.status().done

    assert_each_runs_once(fleet, task, 300)
