"""Workers that hold their lease and cannot do their work."""

import json
import signal
import uuid
from contextlib import ExitStack, closing, contextmanager

import httpx
import psycopg2
import pytest

from fanout_core.telemetry.cluster import ClusterCollector
from fanout_core.upkeep import diagnose
from tests.dying.checks import (
    PATIENCE,
    SHORT_LEASE,
    assert_all_succeed_with_no_retry,
    assert_each_runs_once,
    holding,
    reclaimed_workers,
    runs,
)
from tests.support.addresses import changed_url, reserved_port
from tests.support.postgres import throwaway_server
from tests.support.processes import is_running
from tests.support.waiting import wait_until


@pytest.fixture
def own_server():
    """A small one, where the test itself can still connect when other roles cannot."""
    with throwaway_server(max_connections=25, superuser_reserved_connections=10) as server:
        yield server


@contextmanager
def probed_worker(fleet, **options):
    """A worker with a short lease, whose `probe(path)` asks its health port."""
    with reserved_port() as port, httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        worker = fleet.worker("--host", "127.0.0.1", "--port", port, FANOUT_LEASE=SHORT_LEASE, **options)
        worker.probe = client.get
        yield worker


def wait_until_all_name(fleet, worker, task, cause, words):
    db = fleet.client.backend.db
    collector = ClusterCollector(db)

    def silent():
        ready, waiting = worker.probe("/readyz"), task.waiting()
        samples = [sample for metric in collector.collect() for sample in metric.samples]
        names = {
            "readiness": ready.status_code == 503 and words in ready.text,
            "waiting": waiting and waiting.reason == "stalled" and words in waiting.message,
            "doctor": any(each.level == "fault" and words in each.message for each in diagnose(db)),
            "log": any(each["cause"] == cause and words in each["reason"] for each in worker.logs("worker_stalled")),
            "metric": any(each.labels == {"cause": cause} and each.value == 1 for each in samples),
        }
        return [name for name, said in names.items() if not said]

    wait_until(lambda: not silent(), 60, silent)
    assert worker.probe("/healthz").status_code == 200


def wait_until_ready(worker):
    wait_until(lambda: worker.probe("/readyz").status_code == 200)


@contextmanager
def plain_role(fleet):
    """The name and URL of a role that is no superuser, so that connection limits bind it."""
    role = f"fanout_test_{uuid.uuid4().hex}"
    fleet.query(
        f"""CREATE ROLE {role} LOGIN PASSWORD 'test'; GRANT USAGE ON SCHEMA fanout TO {role};
            GRANT ALL ON ALL TABLES IN SCHEMA fanout TO {role};
            GRANT USAGE ON ALL SEQUENCES IN SCHEMA fanout TO {role}"""
    )
    try:
        yield role, changed_url(fleet.url, user=role, password="test")
    finally:
        fleet.query(f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.mark.slow
def test_a_process_that_may_open_no_connection_gives_its_claims_to_another_worker(fleet):
    with plain_role(fleet) as (role, url), probed_worker(fleet, FANOUT_DATABASE_URL=url, CAP=2) as worker:
        task = fleet.client.submit("capped", [{"gate": "go"}] * 4)
        fleet.wait_for_notes("start", 2)
        fleet.query(f"ALTER ROLE {role} CONNECTION LIMIT 0")
        renewer = "SELECT pid FROM pg_stat_activity WHERE usename = %s AND query LIKE '%%WITH renewed%%'"
        [(spared,)] = wait_until(lambda: fleet.query(renewer, [role]))
        ending = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s AND pid <> %s"
        fleet.query(ending, [role, spared])

        wait_until_all_name(fleet, worker, task, "too_many_connections", "too many connections for role")
        other = fleet.worker(CAP=2, FANOUT_LEASE=SHORT_LEASE)
        fleet.wait_for_notes("start", 2, worker=other.pid)
        fleet.open("go")
        assert_all_succeed_with_no_retry(fleet, task, 4)
        assert (worker.probe("/readyz").status_code, reclaimed_workers(fleet)) == (503, 0)
        listed = json.loads(fleet.run("workers", "--json").stdout)
        assert [each["stall_cause"] for each in listed] == ["too_many_connections", None]

        fleet.query(f"ALTER ROLE {role} CONNECTION LIMIT -1")
        wait_until_ready(worker)


@pytest.mark.slow
def test_max_connections_is_reached_before_the_first_limit(own_fleet):
    fleet = own_fleet
    fleet.client.migrate()
    with plain_role(fleet) as (_, url), probed_worker(fleet, FANOUT_DATABASE_URL=url) as worker:
        with ExitStack() as crowd:
            with pytest.raises(psycopg2.OperationalError, match="connection slots"):
                while True:
                    crowd.enter_context(closing(psycopg2.connect(url)))
            task = fleet.client.submit("limited", [{}, {}])
            wait_until_all_name(fleet, worker, task, "too_many_connections", "remaining connection slots")
        assert_all_succeed_with_no_retry(fleet, task, 2)
        wait_until_ready(worker)


FULL_DISK = """
    CREATE FUNCTION no_space() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device'; END $$;
    CREATE TRIGGER no_space BEFORE UPDATE ON fanout.item EXECUTE FUNCTION no_space()"""


@contextmanager
def full_disk(fleet):
    fleet.query(FULL_DISK)
    yield
    fleet.query("DROP FUNCTION no_space CASCADE")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        (full_disk, "disk_full", "the database's disk is full"),
        (lambda fleet: holding(fleet, "LOCK fanout.item IN SHARE MODE"), "no_reply", "no answer from the database"),
    ],
    ids=["full disk", "lock"],
)
def test_a_database_that_stores_nothing_is_named_and_finished_work_waits_for_it(fleet, fault, cause, words):
    with probed_worker(fleet) as worker:
        task = fleet.client.submit("capped", [{"gate": "go"}] * 3)
        fleet.wait_for_notes("start", 3)
        with fault(fleet):
            fleet.open("go")
            wait_until_all_name(fleet, worker, task, cause, words)
            [(since,)] = fleet.query("SELECT clock_timestamp()")
            wait_until(lambda: fleet.query("SELECT 1 FROM fanout.worker WHERE expires_at > %s + 2 * lease", [since]))
        assert_each_runs_once(fleet, task, 3)
        wait_until_ready(worker)
        assert worker.logs("process_stalled") == []


@pytest.mark.slow
def test_a_process_that_loses_a_thread_or_its_loop_is_replaced_and_one_that_cannot_start_is_named(fleet):
    with probed_worker(fleet, threads=1) as worker:
        for count, deed in enumerate(["end_thread", "end_dispatcher", "stop_loop"], 1):
            task = fleet.client.submit("rough", [{"do": deed, "once": True}, {}])
            assert_all_succeed_with_no_retry(fleet, task, 2)
            assert "has lost its thread" in worker.wait_for_log("process_stalled", count)[-1]["reason"]
        assert worker.logs("worker_stalled")[0]["cause"] == "lost_thread"
        # The run that was in flight answers for it, so one that does this every time fails in the end.
        deaths = "SELECT data ->> 'message' FROM fanout.event WHERE task_id = %s AND data ->> 'type' = 'died'"
        assert "has lost its thread" in fleet.query(deaths, [task.id])[0][0]
        assert runs(fleet, task)["0"] == 2

        fleet.open("broken-import")
        for process in worker.children():
            process.kill()
        wait_until_all_name(fleet, worker, fleet.client.submit("rough", [{}]), "no_process", "exited with status 1")


def test_handlers_that_leave_standard_error_closed_end_no_thread(fleet):
    worker = fleet.worker(threads=2)
    assert fleet.client.submit("rough", [{"do": "redirect"}] * 2).wait(PATIENCE).succeeded == 2
    assert fleet.client.submit("rough", [{"permanent": "no"}] * 6).wait(PATIENCE).failed == 6
    assert (len(worker.logs("item_failed")), worker.logs("process_stalled")) == (6, [])


STOPPED_WHILE_STARTING = """
import os, signal, dramatiq
from tests.support.app import app

class Stop(dramatiq.Middleware):
    def after_process_boot(self, broker):
        if not os.path.exists("stopped"):
            open("stopped", "w").close()
            os.kill(os.getppid(), signal.SIGSTOP)  # Or the supervisor might kill it before it has ended by itself.
            broker.host.shared.drain()
            os._exit(0)

app.broker.add_middleware(Stop())
"""


@pytest.mark.slow
def test_a_process_that_is_told_to_stop_while_it_starts_is_no_stall(fleet):
    (fleet.folder / "stopping.py").write_text(STOPPED_WHILE_STARTING)
    worker = fleet.worker(ready=False, FANOUT_APP="stopping:app")
    wait_until(lambda: not all(map(is_running, worker.children())), message=fleet.output)
    worker.process.send_signal(signal.SIGCONT)
    worker.wait_for_log("worker_ready")
    assert (worker.logs("worker_stalled"), worker.logs("process_died")) == ([], [])
