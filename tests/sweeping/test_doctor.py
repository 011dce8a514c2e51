"""Each finding of `fanout doctor`, and both commands as a user runs them."""

import json
from contextlib import closing

import psycopg2
import pytest

from fanout_core import Fanout
from fanout_core.model.states import Outcome
from fanout_core.upkeep import diagnose
from tests.support.addresses import reserved_port
from tests.support.postgres import query, throwaway_server
from tests.sweeping.scene import HOUR


def troubles(db, check=None, **options):
    found = [each for each in diagnose(db, **options) if each.level != "ok" and check in (None, each.check)]
    assert all(each.advice for each in found)
    return [f"{each.level} {each.check}: {each.message}. {each.advice}" for each in found]


def troubles_at(url, check=None, **options):
    with closing(Fanout(url)) as app:
        return troubles(app.backend.unchecked, check, **options)


def test_a_sound_deployment_passes_every_check(scene):
    worker = scene.worker()
    scene.dispatched(worker, scene.plain, 3)
    worker.settle_and_claim(worker.settle_and_claim(free_threads=1), free_threads=1)
    scene.sweep()
    checks = ["connection", "schema", "workers", "queues", "sweeper", "counters", "transactions"]
    assert [(each.check, each.level) for each in diagnose(scene.db)] == [(check, "ok") for check in checks]


def test_a_database_that_is_away_is_named_without_its_password():
    with reserved_port() as port:
        [trouble] = troubles_at(f"postgresql://me:hunter2@127.0.0.1:{port}/fanout")
    assert trouble.startswith("fault connection: cannot reach the database")
    assert "hunter2" not in trouble


def test_a_read_only_connection(scene):
    [(name,)] = scene.sql("SELECT current_database()")
    scene.sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    [trouble] = troubles_at(scene.url)
    assert trouble.startswith("fault connection: the connection is read-only")


def test_a_schema_that_is_missing_or_too_new(scene, empty_url):
    [missing] = troubles_at(empty_url)
    assert missing.startswith("fault schema") and "fanout migrate" in missing
    scene.sql("UPDATE fanout.alembic_version SET version_num = '9999'")
    [newer] = troubles(scene.db)
    assert newer.startswith("fault schema") and "upgrade fanout-core" in newer


def test_work_with_no_worker_or_none_that_knows_it(scene):
    assert troubles(scene.db, "queues") == []
    worker = scene.worker()
    scene.dispatched(worker, scene.elsewhere, 1)
    [run] = worker.settle_and_claim(free_threads=1)
    worker.settle_and_claim([run._replace(outcome=Outcome.DEFERRED, delay=HOUR)])
    scene.plain.submit([1])
    scene.slow.submit([1])
    scene.forget_job(worker, "slow")
    [unknown] = troubles(scene.db, "queues")
    assert unknown.startswith("fault queues: the queue main has work for slow.child, which none of its workers knows")

    scene.lose(worker)
    [main] = troubles(scene.db, "queues")
    assert "plain.child, slow.child, and no live worker. Start one with `fanout worker --queues main`" in main
    scene.pass_time(2 * HOUR)
    assert "the queue side has work for elsewhere.child" in troubles(scene.db, "queues")[1]
    none_live, lapsed = troubles(scene.db, "workers")
    assert none_live.startswith("warning workers: no live worker")
    assert lapsed.startswith("warning workers: the lease of 1 worker has lapsed")


def test_a_sweeper_that_never_ran_is_overdue_or_met_a_problem(scene):
    assert troubles(scene.db, "sweeper")[0].startswith("warning sweeper: it has never run")
    scene.sweep()
    scene.pass_time(5 * HOUR)
    assert troubles(scene.db, "sweeper")[0].startswith("warning sweeper: it last ran 5 hours ago")
    task = scene.plain.submit([1])
    scene.sql("DELETE FROM fanout.queue; ALTER TABLE fanout.queue ADD CHECK (task_id IS NULL)")
    assert list(scene.sweep().problems) == [task.id]
    assert "could not sweep 1 task" in troubles(scene.db, "sweeper")[0]


def test_counters_that_differ_from_rows_and_the_advice_works(scene):
    running, closed, emptied = (scene.plain.submit(range(3)) for _ in range(3))
    closed.cancel()
    emptied.cancel()
    scene.sql("UPDATE fanout.task SET succeeded = 1 WHERE id = %s", running.id)
    scene.sql("UPDATE fanout.task SET cancelled = 2, failed = 1 WHERE id = %s", closed.id)
    scene.sql("DELETE FROM fanout.item WHERE task_id = %s", emptied.id)
    first, second, third = troubles(scene.db, "counters")
    assert f"task {running.id} differs from its rows (succeeded: 1 counted, 0 in its rows). Run `fanout sweep`" in first
    assert "fanout sweep" in second
    assert "items: 3 counted, 0 in its rows" in third and "backup" in third
    assert scene.sweep().recounted == [running.id, closed.id]
    assert troubles(scene.db, "counters") == [third]


@pytest.mark.slow
def test_old_transactions_are_named_without_their_text():
    with throwaway_server(max_prepared_transactions=1, autovacuum="off") as server:
        url = server.create_database()
        with closing(Fanout(url)) as app:
            app.migrate()
        with closing(psycopg2.connect(url)) as reader, closing(psycopg2.connect(server.url)) as unrelated:
            for session in (reader, unrelated):
                session.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 'hunter2'")
            assert troubles_at(url, "transactions") == []
            [trouble] = troubles_at(url, "transactions", old_transaction=0)
            assert trouble.startswith("fault") and "hunter2" not in trouble
            assert trouble.endswith(f"SELECT pg_terminate_backend({reader.get_backend_pid()})")
        query(url, "BEGIN; CREATE TABLE t (); PREPARE TRANSACTION 'forgotten'")
        assert "ROLLBACK PREPARED 'forgotten'" in troubles_at(url, "transactions", old_transaction=0)[-1]


def test_the_commands_say_what_they_found_and_did(scene, fleet):
    task = scene.plain.submit([1, 2])
    sick = fleet.run("doctor")
    assert sick.returncode == 1
    assert "fanout worker --queues main" in sick.stdout

    swept = fleet.run("sweep", "--stuck-after", 0.001)
    assert swept.returncode == 0
    assert f"Task {task.id}: ended by the sweeper" in swept.stdout and f"fanout retry {task.id}" in swept.stdout
    assert task.wait(5).state == "failed"

    healed = fleet.run("doctor", "--json")
    assert (healed.returncode, json.loads(healed.stdout)["ok"]) == (0, True)
    assert json.loads(fleet.run("sweep", "--keep-days", 0, "--json").stdout)["deleted_tasks"] == 1
