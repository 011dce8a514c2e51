"""Each release's own workers, server, client and script, through the drain and the migration."""

import json
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing, contextmanager

import httpx
import psycopg2
import pytest

from fanout_core.model.version import VERSION
from fanout_core.store.migration import schema
from tests.release import app, released
from tests.release.schemas import schema_dump
from tests.support.addresses import reserved_port
from tests.support.fleet import Fleet
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

TOO_NEW = f"(revision {schema.REVISION}) is newer than this code"
MIGRATED = f"Migrated the schema to revision {schema.REVISION}.\n"
CAPS = "SELECT name, operator_concurrency FROM fanout.allowance WHERE kind = 'queue' ORDER BY name"
HELD = "SELECT actor_name FROM fanout.queue WHERE owner IS NOT NULL ORDER BY 1"
# Stops the migration inside its transaction, with the tables changed, until the sequence is drawn from.
HOLD_UP = """
    CREATE SEQUENCE go;
    CREATE FUNCTION hold_up() RETURNS event_trigger LANGUAGE plpgsql AS
    $$ BEGIN WHILE NOT (SELECT is_called FROM public.go) LOOP PERFORM pg_sleep(0.02); END LOOP; END $$;
    CREATE EVENT TRIGGER hold_up ON ddl_command_end WHEN TAG IN ('CREATE PROCEDURE') EXECUTE FUNCTION hold_up()"""
HELD_UP = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
each_release = pytest.mark.parametrize("release", [released.FIRST, released.LAST], ids=lambda each: each.version)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return {
        each: released.install(each, tmp_path_factory.mktemp("released")) for each in (released.FIRST, released.LAST)
    }


@pytest.fixture
def release():
    return released.LAST


@pytest.fixture
def old(installed, release):
    """The variables that make a command run the release."""
    return installed[release]


@pytest.fixture
def fleet(empty_url, tmp_path, release, old):
    """A fleet on a schema that the release made."""
    with closing(Fleet(empty_url, tmp_path)) as fleet:
        fleet.environment["FANOUT_APP"] = "tests.release.app:app"
        assert fleet.run("migrate", **old).stdout == f"Migrated the schema to revision {release.revision}.\n"
        yield fleet
        assert fleet.miscounted() == []


@contextmanager
def program(fleet, old, *arguments):
    with (fleet.folder / "program.err").open("a") as errors:
        running = subprocess.Popen(
            [sys.executable, *arguments], env=fleet.environment | old, cwd=fleet.folder, stderr=errors
        )
    try:
        yield running
    finally:
        running.kill()
        running.wait()


def run_program(fleet, old, code):
    with program(fleet, old, "-c", f"from tests.release.app import *; {code}") as running:
        assert running.wait(60) == 0, (fleet.folder / "program.err").read_text()


def probe(port):
    try:
        answer = httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False)
    except httpx.TransportError:
        return None, ""
    return answer.status_code, answer.text


def wait_for_reason(migration, *parts):
    def said():
        return any(all(part in line["waiting_for"] for part in parts) for line in migration.logs("migration_waiting"))

    wait_until(said, 60, lambda: migration.stderr)


def work_goes_on(fleet):
    fleet.wait_for_notes("finish", len(fleet.notes("finish")) + 1)


def ends(fleet):
    """Every task's job and counts, once all are done."""
    unfinished = "SELECT id FROM fanout.task WHERE closed_at IS NULL OR finishing"
    wait_until(lambda: not fleet.query(unfinished), 120, fleet.output)
    return {row[0]: row[1:] for row in fleet.query("SELECT id::text, job, state, succeeded, failed FROM fanout.task")}


@each_release
def test_under_load_nothing_is_lost_or_paid_twice_wherever_the_migration_is_killed(fleet, release, old, url):
    with ExitStack() as stack:
        worker_port, api_port = (stack.enter_context(reserved_port()) for _ in range(2))
        fleet.start("serve", "--port", api_port, **old)
        # With no grace, anything that it still held at the migration would be cut off.
        worker = fleet.worker("--host", "127.0.0.1", "--port", worker_port, processes=2, FANOUT_GRACE=0, **old)
        assert fleet.run("queues", "set", "capped", "--concurrency", 4, **old).returncode == 0
        run_program(fleet, old, "long.submit(['call', 'call']); long.submit(); long.submit([])")
        client = stack.enter_context(program(fleet, old, "-m", app.__name__))
        for event, count in (("long_call", 2), ("listing", 1), ("long_finish", 1), ("finish", 1)):
            fleet.wait_for_notes(event, count)
        caps = fleet.query(CAPS)
        assert ("capped", 4) in caps

        # While a backup is in the way, nothing stops.
        with closing(psycopg2.connect(fleet.url, application_name="backup")) as reader:
            reader.cursor().execute("LOCK fanout.item IN ACCESS SHARE MODE; SELECT 'hunter2'")
            migration = fleet.start("migrate")
            wait_for_reason(migration, f"process {reader.get_backend_pid()} (backup), which holds fanout.item")
            work_goes_on(fleet)
            assert "hunter2" not in migration.stderr
            migration.signal_all(signal.SIGKILL)

        # Work goes on by itself after a drain is cut short.
        for ending in (signal.SIGINT, signal.SIGKILL):
            migration = fleet.start("migrate")
            wait_for_reason(
                migration,
                f"(pid {worker.pid})",
                "long.child (task 1)",
                "long.manager (task 2)",
                "long.on_finish (task 3)",
            )
            wait_until(
                lambda: {name for (name,) in fleet.query(HELD)} <= {"long.child", "long.manager", "long.on_finish"}
            )
            started = len(fleet.notes("start"))
            fleet.wait_for_notes("submitted", len(fleet.notes("submitted")) + 4)
            assert len(fleet.notes("start")) == started and probe(worker_port)[0] == probe(api_port)[0] == 200
            migration.signal_all(ending)
            assert migration.wait() != 0
            work_goes_on(fleet)

        # It waits for the manager and the hook too, and is killed inside its transaction.
        fleet.query(HOLD_UP)
        migration = fleet.start("migrate")
        wait_for_reason(migration, "long.child")
        for gate, left in (("call", ["long.manager", "long.on_finish"]), ("list", ["long.on_finish"])):
            fleet.open(gate)
            wait_until(lambda left=left: [name for (name,) in fleet.query(HELD)] == left, 60, fleet.output)
        assert not fleet.query(HELD_UP)
        fleet.open("finish")
        wait_until(lambda: fleet.query(HELD_UP), 60, fleet.output)
        migration.signal_all(signal.SIGKILL)
        migration.wait()
        fleet.query("SELECT nextval('go')")
        work_goes_on(fleet)
        assert fleet.query("SELECT * FROM fanout.alembic_version") == [(release.revision,)] and client.poll() is None

        # It is killed as soon as it has committed, perhaps with indexes left to build, and two more then finish it.
        migration = fleet.start("migrate")
        wait_until(
            lambda: fleet.query("SELECT * FROM fanout.alembic_version") == [(schema.REVISION,)], 60, fleet.output
        )
        migration.process.kill()
        started = len(fleet.notes("start"))
        assert [each.wait() for each in [fleet.start("migrate"), fleet.start("migrate")]] == [0, 0]

        wait_until(lambda: probe(api_port)[0] == 503 and TOO_NEW in probe(api_port)[1])
        if release == released.FIRST:
            assert worker.wait() == 1 and TOO_NEW in worker.stderr
        else:
            wait_until(lambda: probe(worker_port)[0] == 503 and TOO_NEW in probe(worker_port)[1])
            wait_until(lambda: not worker.children())
        assert len(fleet.notes("start")) == started
    assert fleet.query(CAPS) == caps

    fleet.worker()
    tasks = ends(fleet)
    assert tasks.keys() >= {note["task"] for note in fleet.notes("submitted")}
    assert [tasks.pop(number) for number in "123"] == [("long", "completed", count, 0) for count in (2, 1, 0)]
    assert set(tasks.values()) == {("paid", "completed", app.ITEMS - 1, 1), ("quick", "completed", app.ITEMS, 0)}
    paid = [number for number, (job, *_) in tasks.items() if job == "paid"]
    calls = Counter((note["task"], note["key"]) for note in fleet.notes("call"))
    assert (len(calls), set(calls.values())) == (len(paid) * app.ITEMS, {1})
    long_calls = Counter((note["task"], note["key"], note["step"]) for note in fleet.notes("long_call"))
    assert (len(long_calls), set(long_calls.values())) == (3 * app.STEPS, {1})
    assert sorted(note["task"] for note in fleet.notes("finish")) == sorted(paid)
    assert (sorted(note["task"] for note in fleet.notes("long_finish")), len(fleet.notes("listing"))) == (
        ["1", "2", "3"],
        1,
    )
    results = """SELECT DISTINCT result::text::int = data::text::int * 2 FROM fanout.item
                 WHERE task_id > 3 AND state = 'succeeded'"""
    assert fleet.query(results) == [(True,)]
    assert fleet.peak() <= 4 and fleet.peak("call", "called") <= app.CONCURRENCY
    assert fleet.query("SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()") == [(0,)]

    if release == released.LAST:
        wait_until(lambda: fleet.query("SELECT 1 FROM fanout.worker WHERE stall_cause = 'schema'"))  # At a renewal.
        listed = json.loads(fleet.run("workers", "--json").stdout)
        assert [(each["version"], bool(each["stall"])) for each in listed] == [
            (release.version, True),
            (VERSION, False),
        ]
        findings = json.loads(fleet.run("doctor", "--json").stdout)["findings"]
        assert any(f"1 of version {release.version}" in each["message"] for each in findings)
    fleet.query("DROP FUNCTION hold_up CASCADE; DROP SEQUENCE go")
    assert schema_dump(fleet.url) == schema_dump(url)


def test_a_scripts_worker_and_a_queue_that_is_declared_during_the_drain_are_stopped_too(fleet, old):
    script = "from tests.release.app import *; long.run(['call', 'call'], threads=1, progress=False)"
    with program(fleet, old, "-c", script):
        fleet.wait_for_notes("long_call")
        migration = fleet.start("migrate")
        wait_for_reason(migration, "1 of long.child (task 1)")
        (fleet.folder / "late.py").write_text(
            "from tests.release.app import app, note\n"
            "job = app.job('late', queue='late')(lambda item, ctx: note('late'))\n"
        )
        fleet.worker("--queues", "late", FANOUT_APP="late:app", **old)
        run_program(fleet, old, "import late; late.job.submit([1])")

        # The old sweeper does not take a task that waits out a long drain for a stuck one.
        fleet.query(
            """UPDATE fanout.worker SET started_at = started_at - interval '1 day';
               UPDATE fanout.queue SET mtime = mtime - interval '1 day';
               UPDATE fanout.task SET progress_at = progress_at - interval '1 day' WHERE job = 'late'"""
        )
        wait_until(lambda: fleet.query("SELECT 1 FROM fanout.task WHERE job = 'late' AND waited_at > progress_at"))
        assert json.loads(fleet.run("sweep", "--json", **old).stdout)["problems"] == {}

        fleet.open("call")
        assert (migration.wait(), migration.stdout) == (0, MIGRATED)
        # Old code ends at its next check of the schema, or sooner if it calls a function that has gone.
        errors = fleet.folder / "program.err"
        wait_until(lambda: any(each in errors.read_text() for each in (TOO_NEW, "errors.UndefinedFunction")))
        assert (len(fleet.notes("long_call")), fleet.notes("late")) == (app.STEPS, [])

    fleet.open("finish")
    run_program(fleet, {}, "import late; [app.task(number).run(progress=False) for number in '12']")
    assert ends(fleet) == {"1": ("long", "completed", 2, 0), "2": ("late", "completed", 1, 0)}
    assert (len(fleet.notes("long_call")), len(fleet.notes("late"))) == (2 * app.STEPS, 1)


def test_workers_go_back_to_work_if_a_backup_begins_during_the_drain(fleet, old):
    fleet.worker(**old)
    fleet.open("finish")
    run_program(fleet, old, "long.submit(['call'])")
    fleet.wait_for_notes("long_call")
    migration = fleet.start("migrate")
    wait_for_reason(migration, "long.child")
    run_program(fleet, old, "paid.submit()")
    with closing(psycopg2.connect(fleet.url, application_name="backup")) as reader:
        reader.cursor().execute("LOCK fanout.item IN ACCESS SHARE MODE")
        fleet.open("call")
        wait_for_reason(migration, "(backup)")
        fleet.wait_for_notes("finish")
    assert (migration.wait(), migration.stdout) == (0, MIGRATED)


def test_a_worker_that_dies_during_the_drain_does_not_hold_the_migration_up(fleet, old):
    worker = fleet.worker(FANOUT_LEASE=2, **old)
    run_program(fleet, old, "long.submit(['call'])")
    fleet.wait_for_notes("long_call")
    migration = fleet.start("migrate")
    wait_for_reason(migration, "long.child")
    worker.signal_all(signal.SIGKILL)
    assert (migration.wait(), migration.stdout) == (0, MIGRATED)
    fleet.open("call")
    fleet.open("finish")
    fleet.worker(FANOUT_LEASE=2)
    assert ends(fleet) == {"1": ("long", "completed", 1, 0)}
