"""The work of a statement follows its batch, not the backlog, whatever the statistics say."""

from types import SimpleNamespace

import pytest

from fanout_core.store.operation import sweeping, workers
from fanout_core.store.task import items
from tests.support.by_hand import HandWorker
from tests.support.postgres import query

BACKLOG = 20_000
ROWS_READ = """SELECT sum(pg_stat_get_xact_tuples_returned(c.oid))
               FROM pg_class c LEFT JOIN pg_index i ON i.indexrelid = c.oid
               WHERE coalesce(i.indrelid, c.oid) IN ('fanout.queue'::regclass, 'fanout.item'::regclass)"""


def rows_read(db, work):
    """How many rows and index entries of the two large tables `work(session)` reads."""
    with db.transaction() as session:
        [(before,)] = session.rows(ROWS_READ)
        work(SimpleNamespace(rows=session.rows, write=lambda sql, values, **_: session.rows(sql, values)))
        return session.rows(ROWS_READ)[0][0] - before


@pytest.mark.parametrize("statistics", ["none", "of empty tables", "fresh"])
def test_claiming_settling_and_paging_do_not_scan_the_backlog(app, url, statistics):
    for table in ("queue", "item"):
        query(url, f"ALTER TABLE fanout.{table} SET (autovacuum_enabled = false)")
    if statistics == "of empty tables":
        query(url, "VACUUM ANALYZE")
    job = app.job("work")(lambda item, ctx: None)
    hand = HandWorker(app)
    # Plans are cached from the first use, when the tables are tiny.
    job.submit([1])
    hand.dispatch()
    hand.settle_and_claim(hand.settle_and_claim(free_threads=1))
    task = job.submit(range(BACKLOG))
    for _ in range(BACKLOG // 1000):
        hand.dispatch()
    if statistics == "fresh":
        query(url, "ANALYZE")

    def claim_and_settle(session):
        [(ids,)] = session.rows(
            """SELECT ids::text
               FROM fanout.claim(%(worker)s, %(process)s, %(epoch)s, 'default', '{}', '{work.child}', 8, 0, 0,
                   NULL, false, '{}')""",
            hand.owner._asdict(),
        )
        session.rows(
            """SELECT fanout.settle(array_agg((c -> 0 ->> n)::uuid), array_agg((c -> 1 ->> n)::bigint),
                   array_agg((c -> 4 ->> n)::bigint), array_agg((c -> 5 ->> n)::int),
                   array_agg('succeeded'::text), array_agg('1'::text), '{}')
               FROM fanout.describe_claims(%(process)s, %(ids)s) described(c), generate_series(0, 7) n""",
            {"process": hand.owner.process, "ids": ids},
        )

    assert 8 <= rows_read(hand.db, claim_and_settle) < 300
    assert task.status().succeeded == 8
    assert 50 <= rows_read(hand.db, lambda db: items.page(db, int(task.id), state=None, after=100, limit=50)) < 300


def test_recovering_a_dead_process_does_not_scan_the_backlog(app, url):
    query(url, "ALTER TABLE fanout.queue SET (autovacuum_enabled = false)")
    job = app.job("work")(lambda item, ctx: None)
    hand = HandWorker(app)
    job.submit(range(8))
    runs = hand.settle_and_claim(free_threads=8)
    query(url, "ANALYZE")  # At a moment when this process holds every message.
    job.submit(range(BACKLOG))
    for _ in range(BACKLOG // 1000):
        hand.dispatch()

    for work in (
        lambda db: workers.claims_of(db, hand.owner.process),
        lambda db: workers.suspect(db, hand.owner.process, [run.token for run in runs]),
        sweeping.release_ownerless,
    ):
        assert 8 <= rows_read(hand.db, work) < 300
