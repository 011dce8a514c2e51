"""A timeout is sent from another thread, and must land only in the user's own code."""

import asyncio
import logging
import math
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fanout_core.runtime.run import timeout as timeouts
from fanout_core.runtime.shared_state import SharedState
from fanout_core.supervisor.inline import inline_worker


@pytest.mark.slow
@pytest.mark.parametrize("through", ["ctx.log", "logging"])
def test_a_timeout_in_a_loop_that_logs_leaves_no_lock_held(app, tmp_path, monkeypatch, through):
    monkeypatch.setattr(timeouts, "_TICK", 0.001)
    logger, landed = logging.getLogger("fanout_core.handler"), set()
    monkeypatch.setattr(logger, "handlers", [handler := logging.FileHandler(tmp_path / "log")])
    monkeypatch.setattr(logger, "propagate", False)

    @app.job("chatter", timeout=0.002, retries=0)
    def chatter(item, ctx):
        try:
            while True:
                ctx.log("working") if through == "ctx.log" else logger.warning("working")
        except BaseException as error:
            trace = error.__traceback__
            while trace.tb_next:
                trace = trace.tb_next
            landed.add(trace.tb_frame.f_code.co_name)
            raise

    with inline_worker(app, threads=2):
        assert chatter.submit(range(300)).wait(60).failed == 300
    # Where it is raised on purpose, in the handler, or on entering the first function that the handler calls.
    assert landed <= {"raise_if_late", "chatter", "log", "warning"}
    with ThreadPoolExecutor(1) as neighbour:
        assert neighbour.submit(handler.lock.acquire, blocking=False).result()


def test_nothing_is_sent_to_a_thread_that_has_moved_on(monkeypatch):
    moved, done = threading.Event(), threading.Lock()

    def move_on():
        moved.set()
        with done:
            return "undisturbed"

    def look_while_it_moves(frame, protected):
        go.set()
        return moved.wait(30)

    go, began = threading.Event(), threading.Event()
    monkeypatch.setattr(timeouts, "_is_users", look_while_it_moves)
    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(threading.get_ident).result()
        with done:
            result = pool.submit(lambda: (began.set(), go.wait(), move_on())[-1])
            began.wait()
            assert not timeouts._raise_in_users_code(thread)
        assert result.result() == "undisturbed"


def test_the_supervisor_sees_a_pause_until_the_run_is_over():
    shared = SharedState()
    shared.start(shared.new_entry(), token=7, deadline=1.0)
    timeout = timeouts.Timeout(60, shared, 0, lambda: None)
    timeout.pause(1)
    assert shared.started() == {7: float("inf")}
    timeout.leave_behind()
    shared.start(0, token=8, deadline=1.0)
    timeout.pause(-1)
    assert shared.started() == {8: 1.0}


PROFILED_AFTER_A_TIMEOUT = """
import cProfile, contextlib, time
from fanout_core.model.errors import TimedOut
from fanout_core.runtime.run.timeout import Timeout
from fanout_core.runtime.shared_state import SharedState

def spin():
    while True:
        time.sleep(0.01)

timeout = Timeout(0, SharedState(), 0, lambda: None)
with contextlib.suppress(TimedOut):
    timeout.start()
    timeout.call(spin)
timeout.stop()
print(cProfile.Profile().runcall(lambda: timeout.expired))
"""


def test_a_profiler_or_debugger_still_works_after_a_timeout():
    ran = subprocess.run([sys.executable, "-c", PROFILED_AFTER_A_TIMEOUT], capture_output=True, text=True, timeout=30)
    assert (ran.stdout, ran.stderr) == ("True\n", "")


STARTED_TOGETHER = """
import threading
from fanout_core.runtime.run.timeout import Timeout
from fanout_core.runtime.shared_state import SharedState

def run():
    timeout = Timeout(60, SharedState(), 0, lambda: None)
    barrier.wait()
    timeout.start()

barrier = threading.Barrier(16)
threads = [threading.Thread(target=run) for _ in range(16)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
print(threading.active_count())
"""


def test_runs_that_start_together_share_one_watcher():
    ran = subprocess.run([sys.executable, "-c", STARTED_TOGETHER], capture_output=True, text=True, timeout=30)
    assert (ran.stdout, ran.stderr) == ("2\n", "")


def test_a_run_whose_worker_has_stopped_does_not_end_the_timeouts_of_others(monkeypatch):
    orphan, other = (timeouts.Timeout(3600, SharedState(), 0, lambda: None) for _ in range(2))
    loop = asyncio.new_event_loop()
    task = loop.create_task(orphan.wait_for(loop.create_future()))
    loop.run_until_complete(asyncio.sleep(0))
    task._log_destroy_pending = False
    loop.close()
    other.disarm()
    monkeypatch.setattr(timeouts, "_watched", {orphan, other})
    timeouts._check_all(math.inf)
    orphan.disarm()
    assert other.expired


def test_runs_that_time_out_together_are_not_hung_while_they_take_turns_to_unwind(monkeypatch):
    now, shared = [100.0], SharedState()
    monkeypatch.setattr(timeouts, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=time.sleep))
    monkeypatch.setattr(timeouts.Timeout, "_last_unwound", (math.inf, 0.0))
    first, last, unrelated = (
        timeouts.Timeout(seconds, shared, shared.new_entry(), lambda: None) for seconds in (1, 1, 9)
    )
    shared.start(1, token=7, deadline=101)
    for now[0], ending in [(105, first), (110, unrelated)]:
        for timeout in (ending, last):
            timeout.detach()
            timeout._check(now[0] + 0.1)
            ending.disarm()
        assert shared.started() == {7: 105}
    last.disarm()
