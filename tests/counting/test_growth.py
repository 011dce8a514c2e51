"""What is done for one key does not grow with its task, and a sweep's statements do not grow with each task."""

from contextlib import closing

import pytest

from fanout_core import Conflict, Fanout, Item, NotFound
from fanout_core.api import operating
from fanout_core.store.connection import database
from fanout_core.supervisor.inline import inline_worker
from fanout_core.upkeep import sweep
from fanout_core.upkeep.report import Report
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.support.waiting import wait_until

KEYS = {"positions": "{}", "names": "paper-{}.pdf", "other numbers": "7{}"}
BLOCKS = """SELECT heap_blks_read + heap_blks_hit + idx_blks_read + idx_blks_hit
            FROM pg_statio_user_tables WHERE relid = 'fanout.item'::regclass"""
OTHERS = """SELECT FROM pg_stat_activity
            WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""


def declare(app):
    return app.job("work")(lambda item, ctx: ctx.spend(usd=1) or {"answer": item.data})


def ended_task(url, size, keys, budget=None):
    """All but its first item are written straight into the table, which is many times quicker than running them."""
    query(url, "ALTER TABLE fanout.item SET (autovacuum_enabled = false)")
    with closing(Fanout(url)) as app:
        task = declare(app).submit([Item(keys.format(0), 0)], budget=budget)
        with inline_worker(app, 1):
            task.wait(30)
    query(
        url,
        """INSERT INTO fanout.item (task_id, position, key, data, state, result, attempts)
           SELECT %(task)s, n, replace(%(keys)s, '{}', n::text), to_json(n), 'succeeded', '{"answer": 0}', 1
           FROM generate_series(1, %(size)s - 1) n;
           UPDATE fanout.task SET total = %(size)s, listed = %(size)s, succeeded = %(size)s, next_position = %(size)s
           WHERE id = %(task)s""",
        {"task": int(task.id), "keys": keys, "size": size},
    )
    return task.id


def blocks_of_items(url, work):
    """How many blocks of the items and their indexes `work(app)` touches. A session reports them as it ends."""

    def so_far():
        wait_until(lambda: not query(url, OTHERS))
        return query(url, BLOCKS)[0][0]

    before = so_far()
    with closing(Fanout(url)) as app:
        declare(app)
        work(app)
    # Before Postgres 15, the report goes through another process.
    return wait_until(lambda: so_far() - before)


@pytest.mark.parametrize(
    ("size", "keys", "statistics"),
    [
        (30_000, "positions", "fresh"),
        (30_000, "names", "of empty tables"),
        (30_000, "other numbers", "none"),
        pytest.param(1_000_000, "names", "fresh", marks=pytest.mark.slow),
    ],
)
def test_reading_or_changing_one_key_does_not_read_the_others(url, size, keys, statistics):
    if statistics == "of empty tables":
        query(url, "VACUUM ANALYZE")
    task_id, key = ended_task(url, size, KEYS[keys]), KEYS[keys].format
    if statistics == "fresh":
        query(url, "ANALYZE fanout.item")

    def read(task):
        assert task.item(key(size - 1)).data == size - 1
        with pytest.raises(NotFound):
            task.item(key(size))

    def correct(task):
        task.correct(key(size - 1), {"answer": 5})
        assert task.item(key(size - 1)).correction == {"answer": 5}

    def redo(task):
        assert task.redo([key(size - 2)]) == 1

    def add(task):
        assert task.add([Item(key(size - 3), size - 3)]) == 0
        assert task.add([Item(key(size), size)]) == 1
        assert task.add([Item(key(size - 3), "new")], changed="replace") == 1

    def add_with_no_key(task):
        assert task.add(["last"]) == 1
        assert task.item(str(size + 1)).data == "last"

    for work in [read, correct, redo, add] + [add_with_no_key] * (keys == "positions"):
        assert blocks_of_items(url, lambda app, work=work: work(app.task(task_id))) < 150, work.__name__


@pytest.mark.parametrize("budget", [None, {"usd": 1000}])
def test_running_one_redone_item_does_not_read_the_items_after_it(url, budget):
    task_id = ended_task(url, 30_000, KEYS["names"], budget)

    def redo_and_run(app):
        task = app.task(task_id)
        assert task.redo(["paper-5.pdf"]) == 1
        with inline_worker(app, 1):
            assert task.wait(30).succeeded == 30_000
        assert task.item("paper-5.pdf").result == {"answer": 5}

    assert blocks_of_items(url, redo_and_run) < 250


def test_keys_that_look_like_positions_or_share_a_hash_are_told_apart(app, url):
    [(twins,)] = query(
        url,
        """SELECT array_agg(key) FROM (SELECT 'k' || generate_series(1, 300000)) k(key)
           GROUP BY hashtext(key) HAVING count(*) > 1 LIMIT 1""",
    )
    keys = ["1", "0", "2", "02", "", "9" * 30, "2147483648", "\N{ARABIC-INDIC DIGIT TWO}", twins[0]]
    job = declare(app)
    task = job.submit([Item(key, number) for number, key in enumerate(keys)])
    job.submit([Item(twins[1], "of another task")])
    assert [task.item(key).position for key in keys] == list(range(len(keys)))
    for absent in ("3", "002", twins[1]):
        with pytest.raises(NotFound):
            task.item(absent)
    with pytest.raises(Conflict, match="other data"):
        task.add([Item("0", 0)])
    assert task.add([Item("3", "new"), Item(twins[1], "twin"), Item("02", 3)]) == 2
    assert task.add(["no key"]) == 1
    assert [task.item(key).data for key in ("3", twins[1], "1" + "0" * 30)] == ["new", "twin", "no key"]


@pytest.mark.parametrize("count", [600, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_sweep_takes_open_tasks_in_sets(app, url, monkeypatch, count):
    job = declare(app)
    HandWorker(app)
    first, *_, middle, last = [job.submit(range(2)) for _ in range(count)]
    statements = []
    run = database.Database.rows
    monkeypatch.setattr(database.Database, "rows", lambda *args, **more: statements.append(args) or run(*args, **more))

    assert sweep(app.backend.db) == Report()
    assert 0 < len(statements) < 20 + count / 50

    # They have all waited for hours, with good reason. Three are damaged.
    operating.set_queue(app, "default", concurrency=0)
    query(
        url,
        """UPDATE fanout.task SET progress_at = now() - interval '3 hours', waited_at = now() - interval '3 hours';
           UPDATE fanout.task SET succeeded = 1 WHERE id = %s;
           DELETE FROM fanout.queue WHERE task_id IN (%s, %s) AND position = 1""",
        [first.id, middle.id, last.id],
    )
    statements.clear()
    assert sweep(app.backend.db) == Report(recounted=[first.id], restored_messages=2)
    assert len(statements) < 40 + count / 50
    assert (
        query(url, "SELECT id FROM fanout.task WHERE greatest(waited_at, progress_at) < now() - interval '1 hour'")
        == []
    )
