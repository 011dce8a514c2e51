"""A replica that lacks the last commits takes over, and other ways in which a database goes back in time."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg2
import pytest
from psycopg2.extensions import parse_dsn

from fanout_core import Fanout, NotFound
from fanout_core.embedded.account import Account
from tests.dying.checks import APP, PATIENCE, SHORT_LEASE, claims, reclaimed_workers, runs
from tests.support.addresses import changed_url
from tests.support.by_hand import HandWorker
from tests.support.fleet import Fleet
from tests.support.postgres import cut_off, query, throwaway_server
from tests.support.waiting import wait_until

NEW_TASK = """INSERT INTO fanout.task (job, queue, priority, params, remote, has_finish)
              VALUES ('job', 'queue', 0, '{}', false, false) RETURNING id"""
PERMITS = "SELECT in_use FROM fanout.limit_line WHERE in_use > 0"
TOKENS = "SELECT token FROM fanout.queue WHERE token IS NOT NULL"


@pytest.fixture
def pair(own_server, tmp_path):
    """A fleet whose URL names a replica first, and then its primary."""
    name = parse_dsn(own_server.create_database())["dbname"]
    with throwaway_server(replica_of=own_server) as replica:
        hosts = ",".join(f"127.0.0.1:{each.postgres.port}" for each in (replica, own_server))
        with closing(Fleet(f"postgresql://postgres@{hosts}/{name}?target_session_attrs=read-write", tmp_path)) as fleet:
            # Only the test's own queries need that parameter.
            fleet.client = Fanout(plain := fleet.url.partition("?")[0])
            fleet.environment |= {"FANOUT_APP": APP, "FANOUT_DATABASE_URL": plain, "FANOUT_LEASE": SHORT_LEASE}
            yield fleet, own_server, replica
            assert fleet.miscounted() == []


@pytest.mark.slow
def test_a_lagging_replica_is_promoted(pair):
    fleet, primary, replica = pair
    submit = fleet.client.submit
    fleet.client.migrate()
    doomed = fleet.worker(EXTRA_JOB="doomed", CAP=20, threads=1)
    killed = submit("doomed", [{"gate": "before"}])
    fleet.wait_for_notes("start", task=killed)
    fleet.worker(CAP=20, threads=12)
    settled = submit("capped", [{"gate": "before"}] * 2)
    fleet.wait_for_notes("start", 2, settled)
    limited = submit("limited", [{"gate": "before", "then": "after"}])
    fleet.wait_for_notes("inside")
    cut_off(replica, primary)
    assert fleet.query(PERMITS) == [(1,)]

    # The replica misses the release of a killed process, a live one's outcomes and permit, and three tasks.
    doomed.children()[0].kill()
    fleet.wait_for_notes("start", 2, killed)
    fleet.open("before")
    assert [task.wait(PATIENCE).succeeded for task in (killed, settled)] == [1, 2]
    wait_until(lambda: not fleet.query(PERMITS))
    forgotten = [submit("capped", [{"gate": "late", "of": "forgotten"}]) for _ in range(3)]
    for task in forgotten:
        fleet.wait_for_notes("start", task=task)
    old_tokens = fleet.query(TOKENS)
    assert query(changed_url(replica.url, dbname=parse_dsn(fleet.url)["dbname"]), PERMITS) == [(1,)]
    assert query(replica.url, "SELECT pg_promote()") == [(True,)]
    primary.stop()

    fresh = [submit("capped", [{"gate": "after", "of": number}]) for number in range(3)]
    for task in fresh:
        fleet.wait_for_notes("start", task=task)
    assert min(fleet.query(f"{TOKENS} AND task_id >= %s", [fresh[0].id])) > max(old_tokens)
    fleet.open("late")
    for task in forgotten:
        fleet.wait_for_notes("end", task=task)
        with pytest.raises(NotFound):
            task.status()
    wait_until(lambda: not fleet.query(PERMITS))
    fleet.open("after")
    for number, task in enumerate(fresh):
        assert task.wait(PATIENCE).succeeded == 1
        assert [item.result["echo"]["of"] for item in task.items()] == [number]

    assert [task.wait(PATIENCE).succeeded for task in (killed, settled, limited)] == [1, 2, 1]
    assert (list(runs(fleet, killed).values()), list(runs(fleet, settled).values())) == ([3], [2, 2])
    wait_until(lambda: claims(fleet) == 0)
    assert (killed.id, reclaimed_workers(fleet)) == ("1", 0)


def new_id(url):
    return query(url, NEW_TASK)[0][0]


@pytest.mark.slow
def test_ids_count_on_over_a_clean_restart_and_skip_after_a_crash_or_a_restore(own_server, own_fleet):
    url = own_fleet.url
    own_fleet.client.migrate()
    own_server.restart("fast")
    assert [new_id(url), new_id(url)] == [1, 2]
    dump = subprocess.check_output([own_server.postgres.binaries / "pg_dump", "--inserts", url], text=True)
    last = max(new_id(url) for _ in range(50))

    restored = own_server.create_database()
    query(restored, "\n".join(line for line in dump.splitlines() if not line.startswith("\\")))
    assert new_id(restored) > last
    own_server.restart("immediate")
    skipped = new_id(url)
    assert skipped > last + 1000 and new_id(url) == skipped + 1


@pytest.mark.slow
@pytest.mark.parametrize("run_by", ["fanout", "someone else"])
def test_no_id_or_token_returns_after_a_copy_of_a_stopped_servers_files_is_restored(
    own_server, tmp_path, monkeypatch, run_by
):
    if run_by == "someone else":  # Such a server is not told the name of its history.
        spawn = Account.spawn
        monkeypatch.setattr(
            Account,
            "spawn",
            lambda self, command, *more, **options: spawn(
                self, [part for part in command if not part.startswith("--fanout.")], *more, **options
            ),
        )
        own_server.restart()
    url, folder = own_server.create_database(), own_server.postgres.folder

    def ids_and_tokens():
        with closing(Fanout(url)) as app:
            app.queue("default", concurrency=None)
            job, worker = app.job("echo")(lambda item, ctx: None), HandWorker(app)
            for _ in range(40):
                job.submit([1])
            runs = worker.settle_and_claim(free_threads=40)
            worker.settle_and_claim(runs)
            worker.db.close()
        assert len(runs) == 40
        return [run.task_id for run in runs], [run.token for run in runs]

    with closing(Fanout(url)) as app:
        app.migrate()
    assert ids_and_tokens()[0] == list(range(1, 41))
    own_server.stop()
    shutil.copytree(folder, tmp_path / "copy")
    own_server.start()
    ids, tokens = ids_and_tokens()
    assert run_by == "someone else" or ids == list(range(41, 81))

    for _ in range(2):
        own_server.stop()
        shutil.rmtree(own_server.postgres.data_folder)
        shutil.copytree(tmp_path / "copy", folder, dirs_exist_ok=True)
        own_server.start()
        earlier_ids, earlier_tokens, (ids, tokens) = ids, tokens, ids_and_tokens()
        assert min(ids) > max(earlier_ids) and min(tokens) > max(earlier_tokens)


def test_a_skip_holds_if_it_is_forgotten_too_and_blocks_nobody(url):
    impatient, seen = changed_url(url, options="-c lock_timeout=10s"), [0]
    for _ in range(3):
        query(url, "TRUNCATE fanout.continuity; SELECT setval('fanout.task_id_seq', 1)")
        # The bound follows the clock, and a real failover takes seconds.
        query(url, "UPDATE fanout.sequence_bound SET at = at - interval '5 s'")
        with closing(psycopg2.connect(url)) as slow, ThreadPoolExecutor(8) as pool:
            (cursor := slow.cursor()).execute(NEW_TASK)
            ids = [cursor.fetchone()[0], *pool.map(new_id, [impatient] * 16)]
        assert min(ids) > max(seen) and len(set(ids)) == len(ids)
        seen = ids
