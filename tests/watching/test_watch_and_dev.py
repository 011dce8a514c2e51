"""`fanout status`, `watch` and `dev`, run as a user runs them."""

import json
import re
import signal

import psutil
import pytest

from fanout_core.supervisor.inline import inline_worker
from fanout_workers.samples import write_samples
from tests.support.waiting import wait_until
from tests.watching.support import client_for, subscribed


@pytest.mark.slow
def test_status_and_watch_say_why_nothing_moves_and_then_show_the_log(fleet, app, job):
    task = job.submit([{"log": ["你好 \x1b[2J[red]"]}, {"permanent": "bad"}])
    fleet.query("UPDATE fanout.task SET progress_at = now() - interval '1 minute'")
    watch, as_json = fleet.start("watch", task.id), fleet.start("watch", task.id, "--json")
    assert "waiting    no worker is serving the queue work" in fleet.run("status", task.id).stdout
    waiting = json.loads(fleet.run("status", task.id, "--json").stdout)["waiting"]
    assert (waiting["reason"], waiting["idle_seconds"] >= 60) == ("no_worker", True)
    wait_until(lambda: "0/2 done" in watch.stderr and "no worker" in watch.stderr, timeout=60, message=fleet.output)

    with inline_worker(app):
        assert (watch.wait(), as_json.wait()) == (3, 3)
    assert sorted(line.partition(" ")[2] for line in watch.stdout.splitlines()) == [
        '[0] 你好 \\x1b[2J[red] copy="你好 \\u001b[2J[red]"',
        "[1] failed: bad",
    ]
    assert "Task 1 completed (1 of 2 succeeded, 1 failed)" in watch.stderr
    kinds = [json.loads(line)["kind"] for line in as_json.stdout.splitlines()]
    assert (kinds[0], kinds.count("log"), kinds[-1]) == ("progress", 2, "done")


def test_dev_brings_everything_up_and_leaves_nothing_running(fleet, tmp_path_factory):
    write_samples(fleet.folder / "papers")
    outside = tmp_path_factory.mktemp("outside")
    (outside / "private.txt").write_text("private")
    dev = fleet.start("dev", "--port", 0, "--processes", 1, FANOUT_DATABASE_URL=None, FANOUT_APP=None)
    with client_for(dev.wait_for_log("server_ready")[0]["url"]) as api:

        def extract(folder):
            task = api.post("/tasks", json={"job": "extract_documents", "params": {"folder": folder}}).json()
            with subscribed(api, task["id"]) as events:
                return list(events)[-1].data

        assert "<html" in api.get("/").text
        inside, refused = extract("papers"), extract(str(outside))
        assert (inside["succeeded"], inside["failed"]) == (11, 1)
        assert (refused["state"], "outside FANOUT_DOCUMENTS_ROOT" in refused["error"]) == ("failed", True)
        assert f"only under {fleet.folder}" in dev.stderr
        wait_until(lambda: re.search("\nfanout_sweeper_last_run_timestamp_seconds [1-9]", api.get("/metrics").text))

        dev.signal_all(signal.SIGINT)
        assert dev.wait() == 0
    assert "Traceback" not in dev.stderr
    assert [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(fleet.folder))] == []
