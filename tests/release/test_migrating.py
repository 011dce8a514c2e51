"""The routines' one definition, statements outside the transaction, grants, and a schema changing under a worker."""

import json
import re
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import psycopg2
import pytest
from structlog.testing import capture_logs

from fanout_core import Fanout, SchemaError
from fanout_core.model.version import VERSION
from fanout_core.store.migration import schema
from fanout_core.store.run import claims
from fanout_core.store.run.claims import Owner
from fanout_core.supervisor.inline import inline_worker
from fanout_core.upkeep import diagnose
from tests.release.dump import declare
from tests.release.test_dumps import OLDER, dump_of
from tests.support.addresses import changed_url, reserved_port
from tests.support.by_hand import HandWorker
from tests.support.fleet import ROOT
from tests.support.postgres import query
from tests.support.waiting import wait_until

VALID = "SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass('fanout.by_name')"


def test_every_routine_in_the_database_has_one_current_definition(url):
    text = "".join(path.read_text() for path in (ROOT / "migrations/functions").iterdir())
    defined = Counter(re.findall(r"^CREATE OR REPLACE (?:FUNCTION|PROCEDURE) fanout\.(\w+)", text, re.MULTILINE))
    stored = query(url, "SELECT proname FROM pg_proc WHERE pronamespace = 'fanout'::regnamespace")
    assert defined == Counter(name for (name,) in stored)
    assert set(defined.values()) == {1}


def test_an_index_build_says_whom_it_waits_for_and_resumes_after_a_failure(app, url):
    build = "CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS by_name ON fanout.counter (value)"
    query(url, "INSERT INTO fanout.migration_backlog VALUES ('by_name.concurrently.sql', %s)", [build])
    query(url, "INSERT INTO fanout.counter VALUES ('a', 1), ('b', 1)")
    with pytest.raises(SchemaError, match=r"run `fanout migrate` again.*could not create unique index"):
        app.migrate()
    assert query(url, VALID) == [(False,)]
    assert "indexes left to build" in diagnose(app.backend.db)[1].message

    query(url, "DELETE FROM fanout.counter")
    with capture_logs() as lines, ThreadPoolExecutor() as pool:
        with closing(psycopg2.connect(url, application_name="report")) as writer:
            writer.cursor().execute("INSERT INTO fanout.counter VALUES ('c', 1)")
            migrations = [pool.submit(app.migrate) for _ in range(2)]
            reason = f"by_name.concurrently.sql, behind process {writer.get_backend_pid()} (report)"
            wait_until(lambda: {line["waiting_for"] for line in lines} >= {reason, "another migration"})
        assert [each.result() for each in migrations] == [None, None]
    assert query(url, VALID) == [(True,)]
    assert diagnose(app.backend.db)[1].level == "ok"


@pytest.mark.parametrize("revision", OLDER)
def test_a_role_with_rights_on_the_old_tables_and_routines_keeps_working_and_nobody_gains_any(empty_url, revision):
    role = f"fanout_test_{uuid.uuid4().hex}"
    query(empty_url, dump_of(revision))
    query(
        empty_url,
        f"""CREATE ROLE {role} LOGIN PASSWORD 'test'; GRANT USAGE ON SCHEMA fanout TO {role};
            GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA fanout TO {role};
            GRANT USAGE ON ALL SEQUENCES IN SCHEMA fanout TO {role};
            REVOKE ALL ON ALL ROUTINES IN SCHEMA fanout FROM PUBLIC;
            GRANT EXECUTE ON ALL ROUTINES IN SCHEMA fanout TO {role};
            GRANT EXECUTE ON FUNCTION fanout.demand, fanout.seconds TO PUBLIC""",
    )
    try:
        with closing(Fanout(empty_url)) as owner:
            owner.migrate()
        open_to_all = """SELECT proname FROM pg_proc WHERE pronamespace = 'fanout'::regnamespace
                         AND has_function_privilege('public', oid, 'EXECUTE') ORDER BY 1"""
        assert query(empty_url, open_to_all) == [("demand",), ("seconds",)]
        with closing(Fanout(changed_url(empty_url, user=role, password="test"))) as app:
            app.migrate()
            job = app.job("echo")(lambda item, ctx: ctx.step("one", lambda: 1))
            with inline_worker(app):
                assert job.submit(range(5)).wait(60).succeeded == 5
    finally:
        query(empty_url, f"DROP OWNED BY {role} CASCADE; DROP ROLE {role}")


@pytest.mark.parametrize("revision", OLDER)
def test_a_users_views_and_functions_outlast_an_upgrade_or_are_named(empty_url, revision):
    query(empty_url, dump_of(revision))
    query(
        empty_url,
        """CREATE VIEW wanted AS SELECT fanout.demand(), (SELECT count(*) FROM fanout.sweep);
           CREATE FUNCTION pods() RETURNS bigint RETURN fanout.demand(ARRAY['kept']) + 100;
           CREATE VIEW prying AS SELECT fanout.seconds(1)""",
    )
    with closing(Fanout(empty_url)) as app:
        with pytest.raises(SchemaError, match=r"changed nothing.*view prying depends on function fanout.seconds"):
            app.migrate()
        query(empty_url, "DROP VIEW prying")
        app.migrate()
    [(kept, everywhere)] = query(empty_url, "SELECT fanout.demand(ARRAY['kept']), fanout.demand()")
    assert kept > 0 and query(empty_url, "SELECT pods(), * FROM wanted") == [(kept + 100, everywhere, 0)]


def test_an_older_worker_that_has_not_noticed_the_migration_can_claim_nothing(empty_url):
    query(empty_url, dump_of(OLDER[-1]))
    [(worker, process, epoch)] = query(empty_url, "SELECT worker_id, id, epoch FROM fanout.process")
    with closing(Fanout(empty_url)) as app:
        declare(app)
        app.migrate()
        query(empty_url, "UPDATE fanout.worker SET expires_at = now() + interval '1 h'")
        hand = HandWorker(app)
        current, hand.owner = hand.owner, Owner(worker, process, epoch)
        assert hand.settle_and_claim(free_threads=8) == []
        for later in (Owner(worker, process, epoch + 1), Owner(worker, process + 1, 1)):
            assert not claims.attach(hand.db, later, [])
        hand.owner = current
        assert hand.settle_and_claim(free_threads=8) != []
        hand.db.close()


@pytest.mark.slow
def test_a_running_worker_stops_claiming_on_a_schema_that_it_cannot_use_and_says_why(fleet):
    with reserved_port() as port, httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as probe:
        worker = fleet.worker("--host", "127.0.0.1", "--port", port, FANOUT_LEASE=3)
        [listed] = json.loads(fleet.run("workers", "--json").stdout)
        assert (listed["version"], listed["revision"]) == (VERSION, schema.REVISION)
        running = fleet.client.submit("capped", [{"gate": "go"}])
        fleet.wait_for_notes("start")

        fleet.query("UPDATE fanout.alembic_version SET version_num = '9999'")
        wait_until(lambda: probe.get("/readyz").status_code == 503)
        assert "(revision 9999) is newer than this code" in probe.get("/readyz").text
        assert "newer than this code" in worker.wait_for_log("schema_unusable")[0]["reason"]
        wait_until(lambda: fleet.query("SELECT stall_cause FROM fanout.worker") == [("schema",)])
        assert probe.get("/healthz").status_code == 200
        fleet.open("go")
        wait_until(lambda: running.status().succeeded == 1 and not worker.children())
        later = fleet.client.submit("capped", [1])

        assert fleet.notes("start", later) == []
        fleet.query("UPDATE fanout.alembic_version SET version_num = %s", [schema.REVISION])
        assert later.wait(60).succeeded == 1
        assert probe.get("/readyz").status_code == 200
        assert re.search(rf"{worker.pid} .* {schema.REVISION} .* active", fleet.run("workers", COLUMNS=200).stdout)
