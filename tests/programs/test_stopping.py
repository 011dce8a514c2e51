"""By default, stopping a worker or a script pays for no call twice, and never waits for nothing."""

import json
import signal
import subprocess
import sys

import pytest

from fanout_core.model.settings import Settings
from tests.support.waiting import wait_until

CALLS = """
import resource, threading

@app.job("call")
def call(item, ctx):
    note("start")
    wait_at("answer")

@app.job("leaves_a_thread")
def leaves_a_thread(item, ctx):
    threading.Thread(target=wait_at, args=("never",), daemon=False).start()

@app.job("open_files")
def open_files(item, ctx):
    return resource.getrlimit(resource.RLIMIT_NOFILE)
"""


@pytest.fixture
def script(fleet, program):
    """Starts a script that ends with the given line, and returns once both of its calls are under way."""
    started = []

    def start(line="call.run([1, 2])"):
        program(f"{CALLS}\nimport asyncio\n{line}\nnote('went on')")
        with (fleet.folder / "errors").open("w") as errors:
            options = {"cwd": fleet.folder, "env": fleet.environment, "stderr": errors}
            started.append(subprocess.Popen([sys.executable, "program.py"], **options))
        fleet.wait_for_notes("start", 2)
        return started[-1]

    yield start
    for each in started:
        each.kill()
        each.wait()


def stop(fleet, process, number):
    process.send_signal(number)
    wait_until(lambda: "Stopping. Running items get 600 s" in (fleet.folder / "errors").read_text())


@pytest.mark.slow
def test_a_call_of_40_seconds_is_not_repeated(fleet, program):
    program(CALLS + "import time\napp.job('long')(lambda item, ctx: (note('start'), time.sleep(40)))")
    worker = fleet.worker()
    task = fleet.client.submit("long", range(8))
    fleet.wait_for_notes("start", 8)

    assert worker.terminate() == 0
    assert (task.status().succeeded, len(fleet.notes("start")), worker.logs("runs_cut")) == (8, 8, [])


def test_runs_that_the_grace_period_cuts_are_logged(fleet, program):
    assert Settings().grace == 600
    program(CALLS)
    worker = fleet.worker(FANOUT_GRACE=0.2)
    fleet.client.submit("call", [1, 2])
    fleet.wait_for_notes("start", 2)

    assert worker.terminate() == 0
    assert [(line["level"], line["runs"]) for line in worker.logs("runs_cut")] == [("warning", 2)]


@pytest.mark.slow
def test_an_idle_worker_does_not_wait_out_its_grace_for_a_stray_thread(fleet, program):
    program(CALLS)
    worker = fleet.worker(FANOUT_LEASE=2)
    assert fleet.client.submit("leaves_a_thread", [1]).wait(60).succeeded == 1

    assert (worker.terminate(), worker.logs("runs_cut")) == (0, [])


@pytest.mark.slow
@pytest.mark.parametrize("line", ["call.run([1, 2])", "asyncio.run(call.aio.run([1, 2]))"], ids=["sync", "async"])
def test_sigterm_lets_a_scripts_calls_finish(fleet, script, line):
    process = script(line)

    stop(fleet, process, signal.SIGTERM)
    process.terminate()
    fleet.open("answer")

    assert process.wait(60) == 128 + signal.SIGTERM
    [task] = fleet.client.tasks()
    assert (task.status().succeeded, len(fleet.notes("start")), fleet.notes("went on")) == (2, 2, [])


def test_a_second_ctrl_c_stops_a_script_and_says_what_it_cut(fleet, script):
    process = script()

    stop(fleet, process, signal.SIGINT)
    process.send_signal(signal.SIGINT)

    assert process.wait(60) == -signal.SIGINT
    [line] = [line for line in (fleet.folder / "errors").read_text().splitlines() if "runs_cut" in line]
    assert "runs=2" in line


def test_a_worker_may_open_as_many_files_as_the_system_allows(fleet, program):
    program(CALLS)
    limited = ["sh", "-c", 'ulimit -Sn 256; ulimit -Hn 1000; exec "$@"', "sh"]
    (fleet.folder / "items.txt").write_text("a\n")
    run = fleet.run("run", "open_files", "--items", "items.txt", "--processes", 1, under=limited)
    assert json.loads(run.stdout)["result"] == [1000, 1000]
