"""What version 0.2.0 had put on the queue carries on under today's rules."""

from contextlib import closing

import pytest

from fanout_core import Fanout
from fanout_core.model.states import Outcome
from fanout_core.supervisor.inline import inline_worker
from tests.release.test_dumps import dump_of
from tests.support.by_hand import HandWorker
from tests.support.postgres import query

DISPATCHED = """
    WITH t AS (
        INSERT INTO fanout.task (job, queue, key, priority, params, remote, has_finish, state, started_at, frozen,
            listed, total, next_position, last_rank, budget, sample, first_sample)
        VALUES ('old', 'old', 'old', 0, '{}', false, false, 'processing', now(), true, 100, 100, 100, 100,
            %(budget)s, %(sample)s, %(sample)s) RETURNING id
    ), i AS (
        INSERT INTO fanout.item (task_id, position, key, data)
        SELECT id, n, n, to_json(n) FROM t, generate_series(0, 99) n
        RETURNING task_id, position)
    INSERT INTO fanout.queue (message_id, queue_name, actor_name, task_id, position, rank)
    SELECT encode(int8send(task_id) || int8send(position::bigint), 'hex')::uuid, 'old', 'old.child', task_id, position,
        position + 1
    FROM i WHERE position %% (100 / coalesce(%(sample)s, 100)) = 0"""


@pytest.fixture
def app(empty_url):
    query(empty_url, dump_of("0002"))
    with closing(Fanout(empty_url)) as app:
        app.queue("old", concurrency=None)
        yield app


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budget", "sample", "paused_by", "calls"),
    [('{"usd": 3}', None, "budget", 3), (None, 10, "sample", 10), ('{"usd": 50}', 10, "sample", 10)],
)
def test_a_budget_or_a_sample_still_holds(app, empty_url, budget, sample, paused_by, calls):
    query(empty_url, DISPATCHED, {"budget": budget, "sample": sample})
    paid = []
    app.job("old", "old")(lambda item, ctx: paid.append(item.data) or ctx.spend(usd=1))
    app.migrate()
    [task] = app.tasks(key="old")
    with inline_worker(app):
        assert (task.wait(60, stop_on_pause=True).paused_by, len(paid)) == (paused_by, calls)
        task.resume(budget={"usd": 100})
        assert (task.wait(60).succeeded, sorted(paid)) == (100, list(range(100)))


@pytest.mark.slow
@pytest.mark.parametrize(("deaths", "crowd", "together", "fails"), [(1, 8, 8, 0), (2, 8, 1, 0), (3, None, 1, 1)])
def test_suspects_stay_suspects(app, empty_url, deaths, crowd, together, fails):
    query(empty_url, DISPATCHED, {"budget": None, "sample": None})
    query(empty_url, "UPDATE fanout.queue SET deaths = %s, crowd = %s WHERE queue_name = 'old'", [deaths, crowd])
    app.job("old", "old")(lambda item, ctx: None)
    app.migrate()
    hand = HandWorker(app)
    runs = hand.settle_and_claim(free_threads=50)
    hand.settle_and_claim([run._replace(outcome=Outcome.DIED, payload="killed") for run in runs])
    assert (len(runs), next(app.tasks(key="old")).status().failed) == (together, fails)
