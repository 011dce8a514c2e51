"""Data stored by a release opens, whole, in every later one."""

import gzip
from contextlib import closing
from decimal import Decimal

import pytest

from fanout_core import Conflict, Fanout
from fanout_core.api.submission import uploading
from fanout_core.store.migration import schema
from fanout_core.supervisor.inline import inline_worker
from tests.release.dump import DUMPS, UPLOADS, check_schedules, declare, declare_asking, declare_filed, declare_paid
from tests.release.schemas import make_tables, schema_dump
from tests.support.fleet import ROOT
from tests.support.postgres import query

REVISIONS = sorted(path.name.partition(".")[0] for path in DUMPS.iterdir())  # A revision is dumped at its release.
OLDER = [revision for revision in REVISIONS if revision < schema.REVISION]

# By key: the state in the dump, and the items' results once the task has been finished, resumed or retried.
EXPECTED = {
    "completed": ("completed", ["before", "before", "after"]),
    "failed": ("failed", ["after"] * 3),
    "cancelled": ("cancelled", ["before", "after", "after"]),
    "finishing": ("completed", ["before"] * 3),
    "paused": ("paused", ["before", "after", "after"]),
    "cancelling": ("cancelling", ["before", "after", "after"]),
    "listing": ("pending", ["after"] * 3),
    "processing": ("processing", ["before", "before", "after"]),
    "pending": ("pending", ["after"] * 3),
}


def dump_of(revision):
    return gzip.decompress((DUMPS / f"{revision}.sql.gz").read_bytes()).decode()


def test_only_the_newest_migration_may_be_unreleased():
    *older, _ = sorted(path.name.partition("_")[0] for path in (ROOT / "migrations/versions").glob("*.py"))
    assert set(older) <= set(REVISIONS)


@pytest.mark.parametrize("revision", REVISIONS)
def test_a_released_revisions_files_make_the_tables_that_they_made_at_its_release(server, empty_url, revision):
    query(empty_url, dump_of(revision))
    query(empty_url, (ROOT / "migrations/sql/drop_routines.sql").read_text() + "DROP FUNCTION fanout.demand")
    built, restored = server.create_database(), server.create_database()
    try:
        make_tables(built, revision)
        query(restored, "\n".join(schema_dump(built)))  # A restore rewords some constraints.
        assert schema_dump(restored) == schema_dump(empty_url)
    finally:
        server.drop_database(built)
        server.drop_database(restored)


@pytest.mark.parametrize("revision", REVISIONS)
def test_a_dump_migrates_and_all_its_tasks_finish(empty_url, monkeypatch, revision):
    monkeypatch.setenv("FANOUT_LEASE", "5")
    query(empty_url, dump_of(revision))
    with closing(Fanout(empty_url)) as app:
        declare(app)
        app.migrate()
        tasks = {task.status().key: task for task in app.tasks(job="kept")}
        assert {key: task.status().state for key, task in tasks.items()} == {k: v[0] for k, v in EXPECTED.items()}
        assert [(item.data, item.error) for item in tasks["completed"].items()] == [
            ("中文 \0", None),
            ({"b": 1, "a": 2}, None),
            (10**30, "corrupt"),
        ]

        with inline_worker(app):
            tasks["paused"].resume()
            assert tasks["cancelling"].wait(60).state == "cancelled"
            for key in ("completed", "failed", "cancelled", "cancelling"):
                tasks[key].retry_failed()
            ends = {key: task.wait(60) for key, task in tasks.items()}
            app.broker.join("kept", timeout=60_000)

        assert {(end.state, end.succeeded, end.result) for end in ends.values()} == {("completed", 3, 3)}
        assert {key: [item.result for item in task.items()] for key, task in tasks.items()} == {
            key: results for key, (_, results) in EXPECTED.items()
        }
    left = query(empty_url, "SELECT actor_name, state::text FROM fanout.queue WHERE queue_name <> 'paid'")
    assert left == [("single", "done")]
    assert query(empty_url, "SELECT concurrency FROM fanout.allowance WHERE name = 'kept'") == [(7,)]


@pytest.mark.parametrize("revision", REVISIONS[1:])
def test_a_dump_keeps_its_spending_cache_history_subtasks_and_sleeps(empty_url, revision):
    query(empty_url, dump_of(revision))
    # The step takes no cached value that is over a day old, and a dump ages.
    query(empty_url, "UPDATE fanout.cache SET stored_at = now(), expires_at = now() + interval '1 day'")
    with closing(Fanout(empty_url)) as app:
        paid, _ = declare_paid(app, "after")
        app.migrate()
        [spent], [sampled], [parent] = (app.tasks(key=key) for key in ("spent", "sampled", "parent"))
        assert (spent.status().group, spent.status().spent) == ("customer", {"usd": Decimal("0.25")})
        [failure] = spent.item("1").history
        assert 'raise ValueError("corrupt")' in failure.traceback
        assert (sampled.status().paused_by, sampled.status().projected) == ("sample", {"usd": Decimal("0.75")})

        with inline_worker(app):
            sampled.resume()
            again = paid.submit(["cached", "new"], group="customer")
            ends = app.wait([sampled, again, parent], 60)

        assert [(end.succeeded, end.spent.get("usd")) for end in ends] == [(3, 0.75), (2, 0.25), (1, None)]
        assert sorted(item.result for item in sampled.items()) == ["after", "after", "before"]
        assert [item.result for item in again.items()] == ["before", "after"]
        assert [item.result for item in parent.items()] == [[["before", "after"]] * 2]


@pytest.mark.parametrize("revision", REVISIONS[1:])
def test_a_dump_keeps_its_keys_samples_and_reasons_for_stopping(empty_url, revision):
    query(empty_url, dump_of(revision))
    with closing(Fanout(empty_url)) as app:
        declare(app)
        paid, _ = declare_paid(app, "after")
        app.migrate()
        [spent], [sampled], [cancelled] = (app.tasks(key=key) for key in ("spent", "sampled", "cancelled"))
        assert paid.submit(["cached", "corrupt"], key="spent", group="customer") == spent
        assert paid.submit(["cached", "corrupt"], key="spent") != spent
        with pytest.raises(Conflict, match="other items"):
            paid.submit(range(4), key="sampled")
        assert paid.submit(range(3), key="sampled", sample=1, budget={"usd": 9}).status().budget == {"usd": 9}
        sampled.cancel()
        sampled.retry_failed()
        cancelled.redo(["0"])
        assert (sampled.run(progress=False).status().paused_by, sampled.status().succeeded) == ("sample", 1)
        assert cancelled.run(progress=False).status().state == "cancelled"


@pytest.mark.parametrize("revision", REVISIONS[1:])
def test_a_dump_keeps_its_uploads_schedules_and_the_outcomes_that_on_item_has_not_had(empty_url, tmp_path, revision):
    query(empty_url, dump_of(revision).replace(UPLOADS, str(tmp_path)))
    had = []
    with closing(Fanout(empty_url)) as app:
        declare_filed(app, lambda record, connection: had.append((record.task_id, record.key, record.result)))
        app.migrate()
        [refused], [due], [tick] = (app.tasks(key=key) for key in ("refused", "due", "nightly@2020-01-02T18:00:00Z"))
        assert [item.on_item_error for item in refused.items()] == ["ZeroDivisionError: division by zero"] * 2

        [(whole,), (partial,)] = query(empty_url, "SELECT id::text FROM fanout.upload ORDER BY touched_at DESC")
        (tmp_path / whole).mkdir()
        (tmp_path / whole / "1.txt").write_text("read again")
        uploading.receive(app.backend.db, partial, 1, [b"two"])
        assert [item.key for item in uploading.items(app.backend.db, partial, "filed")] == ["a.txt", "中文.txt"]
        query(empty_url, "UPDATE fanout.upload SET touched_at = '2020-01-01'")
        assert list(uploading.remove_unused(app.backend.db)) == [None]
        assert [path.name for path in tmp_path.iterdir()] == [whole]

        with inline_worker(app):
            refused.retry_failed()
            assert [end.finish_error for end in app.wait([refused, due, tick], 60)] == [None] * 3
            outcomes = [(task.id, *each) for task in (refused, due) for each in (("a.txt", "one"), ("中文.txt", "two"))]
            assert sorted(had) == sorted(outcomes)
            due.redo(["中文.txt"])
            due.wait(60)
            assert had[4:] == [(due.id, "中文.txt", "read again")]

        assert [(each.name, each.last_task) for each in app.schedules()] == [("nightly", tick.id)]
        check_schedules(app, 3)
        assert len(list(app.tasks(key="nightly@2020-01-03T18:00:00Z"))) == 1


@pytest.mark.parametrize("revision", REVISIONS[2:])
def test_a_dump_keeps_its_calls_corrections_and_open_batches(empty_url, revision):
    query(empty_url, dump_of(revision))
    with closing(Fanout(empty_url)) as app:
        declare_asking(app, "after")
        app.migrate()
        [asked], [ordered] = (app.tasks(key=key) for key in ("asked", "ordered"))
        assert [(call.key, call.request["messages"][0]["content"], call.tokens) for call in asked.calls()] == [
            ("0", "Q:first good", 10),
            ("0", "Q:second good", 10),
            ("1", "Q:first before", 10),
        ]
        assert sum(batch.calls for batch in ordered.waiting().batches if batch.id) == 2

        asked.retry_failed()
        assert asked.run(progress=False).status().spent["tokens"] == 40
        assert [item.corrected_result for item in asked.items()] == [
            {"first": "before", "second": "by hand"},
            {"first": "before", "second": "after"},
        ]
