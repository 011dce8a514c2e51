"""Code that works in a plain script works at an app's import and in its handlers."""

import json
import re
import signal

import pytest

from tests.support.processes import is_running
from tests.support.waiting import wait_until

NOISY = """
import argparse, atexit, ctypes, signal, sys, threading, time

argparse.ArgumentParser().parse_args()
print("by print")
os.system("echo by a subprocess")
ctypes.CDLL(None).puts(b"by C")
atexit.register(print, "at exit")

def keep_printing():
    while True:
        print("by a thread")
        time.sleep(0.02)

threading.Thread(target=keep_printing, daemon=True).start()
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
os.makedirs("elsewhere", exist_ok=True)
os.chdir("elsewhere")

@app.job("where", backoff=0)
def where(item, ctx):
    print("by a handler")
    return os.path.basename(os.getcwd())
"""


@pytest.mark.slow
def test_standard_output_holds_only_the_commands_result(fleet, program):
    program(NOISY)
    (fleet.folder / "items.txt").write_text("a\n")
    run = fleet.run("run", "where", "--items", "items.txt", "--processes", 1)
    assert (run.returncode, json.loads(run.stdout)["result"]) == (0, "elsewhere")
    for line in ("by print", "by a subprocess", "by C", "at exit", "by a thread", "by a handler"):
        assert line in run.stderr

    submit = fleet.start("submit", "where", "--items", "items.txt")
    results = fleet.start("results", 1, "--out", "/dev/stdout")
    as_json = [fleet.start(*words, "--json") for words in (["status", 1], ["queues"])]
    assert [command.wait() for command in (submit, results, *as_json)] == [0] * 4
    assert (submit.stdout, results.stdout) == ("2\n", run.stdout)
    assert all(json.loads(command.stdout) for command in as_json)


@pytest.mark.slow
@pytest.mark.parametrize("terminal", [False, True], ids=["to a file", "on a terminal"])
def test_every_printed_line_arrives_whole(fleet, program, terminal):
    program("""
        job = app.job("chatty")(lambda item, ctx: [print("line", n) for n in range(item.data, 12_000, 4)] and None)
        job.items(lambda params: range(4))
    """)
    shown = fleet.on_a_terminal("run", "chatty") if terminal else fleet.run("run", "chatty").stderr
    assert sorted(map(int, re.findall(r"line (\d+)\r?\n", shown))) == list(range(12_000))


def test_a_timeout_ends_the_subprocesses_of_its_run_and_no_others(fleet, program):
    program("""
        import asyncio, subprocess, time

        def start(name, **options):
            shell = subprocess.Popen("sleep 600 & echo $!", shell=True, stdout=subprocess.PIPE, **options)
            note(name, child=int(shell.stdout.readline()))
            shell.wait()
            note(name, child=subprocess.Popen(["sleep", "600"], **options).pid)

        @app.job("quick")
        def quick(item, ctx):
            start("kept")

        @app.job("plain", timeout=2, retries=0)
        def plain(item, ctx):
            ctx.step("start", lambda: start("ended"))
            start("kept", start_new_session=True)
            while True:
                time.sleep(0.01)

        @app.job("awaiting", timeout=2, retries=0)
        async def awaiting(item, ctx):
            child = await asyncio.create_subprocess_exec("sleep", "600")
            note("ended", child=child.pid)
            await asyncio.gather(child.wait(), asyncio.to_thread(start, "ended"))
    """)
    worker = fleet.worker()
    statuses = fleet.client.wait([fleet.client.submit(job, [1]) for job in ("quick", "plain", "awaiting")], 60)
    kept, ended = ([line["child"] for line in fleet.notes(name)] for name in ("kept", "ended"))
    try:
        assert ([status.failed for status in statuses], len(kept), len(ended)) == ([0, 1, 1], 4, 5)
        wait_until(lambda: not any(map(is_running, ended)), timeout=10)
        assert all(map(is_running, kept)) and not worker.logs("process_hung")
    finally:
        assert worker.terminate() == 0
    wait_until(lambda: not any(map(is_running, kept)))


@pytest.mark.slow
def test_a_subprocess_takes_its_handlers_sigint_and_not_the_terminals(fleet, program):
    program("""
        import signal, subprocess, sys

        signal.signal(signal.SIGINT, lambda *_: sys.exit(1))

        @app.job("interrupt", retries=0)
        def interrupt(item, ctx):
            with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
                note("started")
                wait_at("go")
                child.stdin.write(b"!")
                alive = child.stdout.read(1).decode()
                child.send_signal(signal.SIGINT)
                return [alive, child.wait(5)]
    """)
    worker = fleet.worker()
    task = fleet.client.submit("interrupt", [1])
    fleet.wait_for_notes("started")
    worker.signal_all(signal.SIGINT)
    worker.wait_for_log("worker_draining")
    fleet.open("go")
    assert worker.wait() == 0
    assert [item.result for item in task.items()] == [["!", -signal.SIGINT]]
