"""A real script and a real Jupyter kernel, with interrupts."""

import signal
import subprocess
import sys

import pytest
from jupyter_client import KernelManager

from tests.support.waiting import wait_until

SCRIPT = """
import logging, sys
from fanout_core import Fanout
from tests.support.app import note, wait_at

print("imported")
app = Fanout()
app.queue("slow", int(sys.argv[1]))

@app.job("slow", "slow")
def slow(item, ctx):
    note("start")
    wait_at(item.data)
    ctx.log("done")
    note("passed")
    return item.key

task = slow.run(["first", "never", "never", "never"], key="mine")
print([item.result for item in task.items()], logging.getLogger().handlers)
"""

DEFINITION = """
app.queue("calls", {cap}, per_process={cap})
app.limit("llm", {cap})

@app.job("ask", "calls")
async def ask(item, ctx):
    async with ctx.limit("llm"):
        open("started", "a").write("x")
        while not os.path.exists("go"):
            await asyncio.sleep(0.01)
    return {answer!r}
"""


@pytest.mark.slow
def test_a_script_needs_no_url_and_no_guard_and_carries_on_after_ctrl_c(fleet):
    (fleet.folder / "script.py").write_text(SCRIPT)
    environment = {name: value for name, value in fleet.environment.items() if not name.startswith("FANOUT_")}
    errors, started = fleet.folder / "errors", []

    def start(cap):
        with errors.open("w") as err:
            options = {"cwd": fleet.folder, "env": environment, "stdout": subprocess.PIPE, "stderr": err, "text": True}
            started.append(subprocess.Popen([sys.executable, "script.py", str(cap)], **options))
        return started[-1]

    try:
        script = start(2)
        wait_until(lambda: len(fleet.notes("start")) == 2, 60, errors.read_text)
        script.send_signal(signal.SIGINT)
        wait_until(lambda: "Stopping" in errors.read_text())
        fleet.open("first")
        wait_until(lambda: fleet.notes("passed"))
        script.send_signal(signal.SIGINT)
        assert script.communicate(timeout=20)[0] == "imported\n" and script.returncode == -signal.SIGINT
        assert "was interrupted. To carry on: app.task(" in errors.read_text()

        script = start(3)
        wait_until(lambda: len(fleet.notes("start")) == 5, 60, errors.read_text)  # The new cap holds.
        fleet.open("never")
        assert script.communicate(timeout=60)[0] == "imported\n['0', '1', '2', '3'] []\n"
        assert script.returncode == 0 and "4 of 4 succeeded" in errors.read_text()
        assert len(fleet.notes("start")) == 5
    finally:
        for each in started:
            each.kill()
            each.wait()


class Notebook:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def start(self, code):
        self.cell, self.outputs = self.client.execute(code), []

    def read(self, until=lambda content: content.get("execution_state") == "idle"):
        """Collect the running cell's outputs, up to its end or another message."""
        while True:
            message = self.client.get_iopub_msg(timeout=60)
            if message["parent_header"].get("msg_id") == self.cell:
                self.outputs.append(message["content"])
                if until(message["content"]):
                    return

    def run(self, code):
        """The cell's standard output, or the error that it raised."""
        self.start(code)
        self.read()
        errors = [f"{each['ename']}: {each['evalue']}" for each in self.outputs if "ename" in each]
        return "".join(errors or [each["text"] for each in self.outputs if each.get("name") == "stdout"]).strip()


@pytest.fixture
def notebook(fleet):
    manager = KernelManager(transport="ipc", ip=str(fleet.folder / "k"), connection_file=str(fleet.folder / "k.json"))
    manager.start_kernel(cwd=fleet.folder, env=fleet.environment | {"IPYTHONDIR": str(fleet.folder / "ipython")})
    try:
        opened = Notebook(manager)
        yield opened
        opened.client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)


def test_a_notebook_defines_its_job_again_and_carries_on_after_an_interrupt(notebook, fleet):
    started = fleet.folder / "started"
    assert notebook.run("import asyncio, os, fanout_core\napp = fanout_core.Fanout()\nasyncio.get_running_loop()") == ""
    assert notebook.run(DEFINITION.format(cap=2, answer="old") + "task = ask.submit(range(6))") == ""

    notebook.start("task.run()")
    wait_until(lambda: started.exists() and started.read_text() == "xx")
    notebook.manager.interrupt_kernel()
    notebook.read(until=lambda content: "Stopping" in content.get("text", ""))
    (fleet.folder / "go").touch()
    notebook.read()
    assert [each["ename"] for each in notebook.outputs if "ename" in each] == ["KeyboardInterrupt"]
    assert notebook.run("print(task.status().state, task.status().succeeded)") == "paused 2"

    assert notebook.run(DEFINITION.format(cap=4, answer="new")) == ""
    assert notebook.run("print(*[item.result for item in task.run().items()])") == "old old new new new new"
    bars = [each["data"]["text/html"] for each in notebook.outputs if "transient" in each]
    assert '<progress value="6" max="6">' in bars[-1] and started.read_text() == "x" * 6
    assert fleet.query("SELECT concurrency FROM fanout.allowance") == [(4,), (4,)]

    (fleet.folder / "twice.py").write_text(
        "from __main__ import app\nfor _ in 'ab':\n    app.job('twice')(lambda item, ctx: None)"
    )
    assert notebook.run("import twice") == "InvalidInput: the job 'twice' is declared twice"
