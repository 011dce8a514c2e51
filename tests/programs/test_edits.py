"""Editing the code under a running worker."""

import os
import signal

import pytest

from tests.support.waiting import wait_until
from tests.watching.support import client_for

FAULTY = """
@app.job("divide", retries=0)
def divide(item, ctx):
    import helper
    note("start")
    wait_at("go")
    return helper.share(0)
"""


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


def test_a_traceback_shows_the_code_that_ran(fleet, program):
    program(FAULTY)
    (fleet.folder / "helper.py").write_text("def share(people):\n    return 1 / people\n")
    worker = fleet.worker()
    task = fleet.client.submit("divide", [1])
    fleet.wait_for_notes("start")

    edit(fleet.folder / "program.py", "share(0)", "share(corrected)")
    edit(fleet.folder / "helper.py", "/ people", "/ corrected")
    fleet.open("go")

    assert task.wait(60).failed == 1
    for shown in (repr(task.item("0")), worker.wait_for_log("item_failed")[0]["exception"]):
        assert "helper.share(0)" in shown and "1 / people" in shown and "corrected" not in shown


@pytest.mark.slow
def test_a_replacement_process_runs_the_code_that_its_worker_began_with(fleet, program):
    program("""
        @app.job("tell", retries=0)
        def tell(item, ctx):
            import helper
            return [os.getpid(), "old", helper.WORD]
    """)
    (fleet.folder / "helper.py").write_text("WORD = 'old'\n")

    def told():
        task = fleet.client.submit("tell", [1])
        assert task.wait(60).succeeded == 1
        return task.item("0").result

    worker = fleet.worker()
    first, *words = told()
    for name in ("program.py", "helper.py"):
        edit(fleet.folder / name, "old", "newer")
    os.kill(first, signal.SIGKILL)
    second, *later = told()
    assert second != first and words == later == ["old", "old"]

    worker.signal_all(signal.SIGTERM)
    assert worker.wait() == 0
    fleet.worker()
    assert told()[1:] == ["newer", "newer"]


@pytest.mark.slow
def test_dev_reloads_once_running_items_have_finished_and_outlives_a_broken_edit(fleet, program):
    program(FAULTY)
    helper = fleet.folder / "helper.py"
    helper.write_text("def share(people):\n    return 'old'\n")
    dev = fleet.start("dev", "--port", 0, "--processes", 1, FANOUT_DATABASE_URL=None)
    url = dev.wait_for_log("server_ready")[0]["url"]

    def said(text, times=1):
        wait_until(lambda: dev.stderr.count(text) >= times, 60, fleet.output)

    def submit(job):
        with client_for(url) as api:
            return api.post("/tasks", json={"job": job, "items": [{"data": 1}]}).raise_for_status().json()["id"]

    def result(task):
        with client_for(url) as api:
            return wait_until(lambda: api.get(f"/tasks/{task}/items").json()["items"][0]["result"], 60, fleet.output)

    first = submit("divide")
    fleet.wait_for_notes("start")
    edit(fleet.folder / "program.py", "return helper.share(0)", "return helper.share(0")
    said("cannot be imported")
    assert "SyntaxError" in dev.stderr
    edit(fleet.folder / "program.py", "share(0", "share(0)\napp.job('added')(lambda item, ctx: 'added')")
    said("Reloading")
    fleet.open("go")
    said("Fanout is at", 2)
    assert (result(first), len(fleet.notes("start")), result(submit("added"))) == ("old", 1, "added")

    edit(helper, "old", "newer")
    said("Fanout is at", 3)
    assert result(submit("divide")) == "newer"

    (fleet.folder / "gate-go").unlink()
    submit("divide")
    fleet.wait_for_notes("start", 3)
    edit(helper, "newer", "newest")
    said("Reloading", 3)
    dev.signal_all(signal.SIGINT)
    said("Stopping")
    fleet.open("go")
    assert (dev.wait(), dev.stderr.count("Fanout is at")) == (0, 3)
