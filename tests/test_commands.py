"""The commands, run as a user runs them."""

import csv
import json
from contextlib import closing

import openpyxl
import psutil
import pytest

from fanout_workers.samples import write_samples
from tests.support.addresses import reserved_port
from tests.support.fleet import Fleet

EMBEDDED = {"FANOUT_DATABASE_URL": None, "FANOUT_APP": None}


def one_error_line(command):
    assert (command.returncode, command.stdout) == (1, "")
    [line] = command.stderr.splitlines()
    return line


def test_the_demo_needs_nothing_and_leaves_nothing_running(fleet):
    demo = fleet.run("demo", **EMBEDDED)
    assert demo.returncode == 0
    assert "Task 1 completed (11 of 12 succeeded, 1 failed)" in demo.stderr
    for shown in ("Invoice 2025-0417", "Lindqvist", "Returned", "Receipt 5120"):
        assert shown in demo.stdout
    assert "item_failed" in demo.stderr and demo.logs() == []  # No line is JSON, though this is no terminal.
    assert [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(fleet.folder))] == []
    # The other commands use the embedded database where it exists.
    assert json.loads(fleet.run("status", "1", "--json", **EMBEDDED).stdout)["succeeded"] == 11


def test_run_extracts_a_folder_and_exits_3_for_its_failures(fleet):
    write_samples(fleet.folder / "my papers")
    run = fleet.run("run", "extract_documents", "--param", "folder=my papers", "--out", "out.jsonl", FANOUT_APP=None)
    assert (run.returncode, run.stdout) == (3, "")
    assert "extract_documents: 12/12 done, 1 failed" in run.stderr
    assert "\x1b" not in run.stderr
    records = {line["key"]: line for line in map(json.loads, (fleet.folder / "out.jsonl").read_text().splitlines())}
    assert len(records) == 12
    assert records["reports/q2.pdf"]["result"]["pages"] == 2
    assert "corrupt" in records["scans/corrupt.pdf"]["error"]


@pytest.mark.slow
def test_run_writes_a_spreadsheet_with_a_row_for_every_file_and_no_path(fleet):
    (papers := fleet.folder / "my papers").mkdir()
    for name in ("a.txt", "data.sav"):
        (papers / name).write_text("=Words")
    (papers / "gone.pdf").symlink_to(papers / "nowhere")
    run = fleet.run("run", "extract_documents", "--param", "folder=my papers", "--out", "out.xlsx", FANOUT_APP=None)
    book = openpyxl.load_workbook(fleet.folder / "out.xlsx")
    assert (run.returncode, book.sheetnames) == (3, ["Documents", "Details"])
    assert list(book.active.values) == [
        ("key", "not read", "note", "text"),
        ("a.txt", None, None, "=Words"),
        ("gone.pdf", "the file does not exist", None, None),
        ("data.sav", "it is not a kind of file that can be read", None, None),
    ]


def test_a_missing_folder_fails_the_task_and_keeps_an_earlier_file(fleet):
    (fleet.folder / "out.jsonl").write_text("earlier")
    run = fleet.run("run", "extract_documents", "--param", "folder=nowhere", "--out", "out.jsonl", FANOUT_APP=None)
    assert run.returncode == 1
    assert "Task 1 failed" in run.stderr
    assert "nowhere" in fleet.client.task("1").status().error
    assert (fleet.folder / "out.jsonl").read_text() == "earlier"


@pytest.mark.slow
def test_run_takes_an_app_from_the_current_folder_and_an_empty_database(empty_url, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from fanout_core import Fanout\napp = Fanout()\n"
        "@app.job('show')\ndef show(item, ctx):\n    print('noise')\n    return [item.data['id'], ctx.params]\n"
    )
    (tmp_path / "rows.csv").write_text("id,name\n007,a\nleft,out\n")
    with closing(Fleet(empty_url, tmp_path)) as fleet:
        params = ["--param", "text=1=2", "--param", "number:=2", "--group", "acme", "--rows", "1-2"]
        run = fleet.run("run", "show", "--app", "mine:app", "--items", "rows.csv", "--key-column", "name", *params)
        assert fleet.client.task("1").status().group == "acme"
    assert run.returncode == 0
    assert json.loads(run.stdout) == {
        "key": "a",
        "data": {"id": "007", "name": "a"},
        "state": "succeeded",
        "result": ["007", {"text": "1=2", "number": 2}],
        "error": None,
        "attempts": 1,
    }


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar(fleet):
    params = ["--param", "count:=100", "--param", 'data:={"sleep": 0.1}']
    shown = fleet.on_a_terminal("run", "capped", "--processes", "1", *params)
    for part in ("━", "100/100 done, 0 failed", "/s", "item-19", "These are the first 20"):
        assert part in shown


@pytest.mark.slow
def test_submit_status_and_results_beside_a_worker(fleet):
    (fleet.folder / "items.jsonl").write_text('1\n{"permanent": "bad \\u001b[31m[red]"}\n{"fail_times": 1}\n')
    submit = fleet.run("submit", "capped", "--items", "items.jsonl", "--key", "once")
    assert (submit.returncode, submit.stdout, submit.stderr) == (0, "1\n", "")
    worker = fleet.worker()
    again = fleet.run("submit", "capped", "--items", "items.jsonl", "--key", "once", "--watch")
    assert (again.returncode, again.stdout) == (3, "1\n")
    assert "failed: 1: bad \\x1b[31m[red]" in again.stderr

    status = fleet.start("status", "1")
    listed = fleet.start("tasks", "--json")
    failed = fleet.start("results", "1", "--state", "failed")
    table = fleet.start("results", "1", "--out", "out.csv")
    assert [command.wait() for command in (status, listed, failed, table)] == [0] * 4
    assert "2 of 3 succeeded, 1 failed" in status.stdout
    assert [(task["id"], task["state"]) for task in json.loads(listed.stdout)] == [("1", "completed")]
    assert json.loads(failed.stdout)["key"] == "1"
    with (fleet.folder / "out.csv").open(encoding="utf-8-sig") as file:
        assert [row["state"] for row in csv.DictReader(file)] == ["succeeded", "failed", "succeeded"]

    # All of a worker's output is JSON, and a success has no line.
    assert worker.terminate() == 0
    assert len(worker.logs()) == len(worker.stderr.splitlines())
    about_items = {
        (line["event"], line["task_id"], line["item"], line["attempt"]) for line in worker.logs() if "item" in line
    }
    assert about_items == {("item_failed", "1", "1", 1), ("item_retrying", "1", "2", 1)}


def test_dramatiqs_own_logs_share_the_stream(fleet):
    worker = fleet.worker(FANOUT_LOG_LEVEL="DEBUG")
    fleet.client.submit("capped", [1]).wait(60)
    assert any(line["logger"].startswith("dramatiq.") and line.get("task_id") == "1" for line in worker.logs())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["submit", "nope"], "unknown job 'nope'; known jobs: capped, hasty, uncapped"),
        (["run", "nope"], "unknown job 'nope'; known jobs: capped, hasty, uncapped"),
        (["submit", "Bad-Name"], "the job name 'Bad-Name' must match"),
        (
            ["submit", "capped", "--items", "twice.csv", "--key-column", "id"],
            "twice.csv, line 3: the key 'a' occurs twice",
        ),
        (["submit", "capped", "--param", f"text={'x' * 70_000}"], "over the limit of 65,536"),
        (["run", "capped", "--out", "no/such/out.csv"], "no/such"),
        (["status", "41"], "no task has the id '41'"),
        (["worker", "--queues", "capped,typo"], "unknown queue 'typo'; the app has: capped, open"),
        (["worker", "--app", "absent:app"], "cannot import the app 'absent:app': ModuleNotFoundError"),
        (["--app", "broken:app", "tasks"], "broken.py, line 2)"),
        (["tasks", "--app", "tests.support.app:application"], "did you mean tests.support.app:app?"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else value[0],
)
def test_bad_input_gets_one_line_and_stores_nothing(fleet, arguments, message):
    (fleet.folder / "twice.csv").write_text("id,name\na,1\na,2\n")
    (fleet.folder / "broken.py").write_text("import os\nos.environ['NOT_SET']\n")
    assert message in one_error_line(fleet.run(*arguments))
    assert list(fleet.client.tasks()) == []


@pytest.mark.slow
def test_database_trouble_gets_one_line_with_no_password(fleet, empty_url):
    with reserved_port() as port:
        nowhere = f"postgresql://me:hunter2@127.0.0.1:{port}/db"
        away = fleet.run("migrate", FANOUT_DATABASE_URL=nowhere, FANOUT_DATABASE_WAIT=0)
    assert "cannot reach the database" in one_error_line(away)
    assert "hunter2" not in away.stderr
    assert "run `fanout migrate`" in one_error_line(fleet.run("submit", "capped", FANOUT_DATABASE_URL=empty_url))
    assert "set FANOUT_DATABASE_URL" in one_error_line(fleet.run("worker", FANOUT_DATABASE_URL=None))
    assert not (fleet.folder / ".fanout").exists()

    fleet.query("UPDATE fanout.alembic_version SET version_num = '9999'")
    assert "newer than this code" in one_error_line(fleet.run("submit", "capped"))
    worker = fleet.run("worker")
    assert worker.returncode == 1
    assert "newer than this code" in worker.stderr.splitlines()[-1]


def test_wrong_usage_exits_2(fleet):
    commands = [fleet.start("submit", "capped", "--param", pair) for pair in ("count", "count:={")]
    assert [command.wait() for command in commands] == [2, 2]
