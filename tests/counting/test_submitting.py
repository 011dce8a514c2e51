"""What `submit` stores, and what it refuses."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg2
import pytest
import sqlalchemy
from sqlalchemy.orm import Session

from fanout_core import Conflict, Fanout, InvalidInput, Item, NotFound, UnknownJob
from fanout_core.store.task import spooling
from fanout_core.supervisor.inline import inline_worker
from tests.support.by_hand import HandWorker
from tests.support.postgres import query

STORED = "SELECT (SELECT count(*) FROM fanout.task), (SELECT count(*) FROM fanout.item), count(*) FROM fanout.queue"


@pytest.fixture
def echo(app):
    return app.job("echo")(lambda item, ctx: item.data)


@pytest.fixture
def engine(url):
    engine = sqlalchemy.create_engine(sqlalchemy.make_url(url).set(drivername="postgresql+psycopg2"))
    yield engine
    engine.dispose()


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


@pytest.mark.parametrize("count", [3, 12_000])
@pytest.mark.parametrize("opener", [lambda engine: engine.connect(), Session], ids=["connection", "session"])
def test_a_task_exists_only_if_the_callers_transaction_commits(echo, engine, url, opener, count):
    with opener(engine) as connection:
        lost = echo.submit(range(count), connection=connection)
        connection.rollback()
        assert query(url, STORED) == [(0, 0, 0)]
        with pytest.raises(NotFound):
            lost.status()

        kept = echo.submit(range(count), params={"text": "100% :sure"}, max_failed="2.5%", connection=connection)
        assert query(url, STORED) == [(0, 0, 0)]
        connection.commit()
    assert query(url, STORED) == [(1, count, 1)]
    assert kept.params == {"text": "100% :sure"}


@pytest.mark.parametrize(
    ("count", "worker", "state", "positions"),
    [
        (100, "live", "processing", list(range(100))),
        (101, "live", "pending", [-1]),
        (0, "live", "pending", [-1]),
        (3, "lapsed", "pending", [-1]),
        (3, "without the job", "pending", [-1]),
    ],
)
def test_only_a_small_task_that_a_worker_can_run_needs_no_manager(app, echo, url, count, worker, state, positions):
    HandWorker(app)
    if worker == "lapsed":
        query(url, "UPDATE fanout.worker SET expires_at = now()")
    elif worker == "without the job":
        query(url, "UPDATE fanout.worker SET actors = '{}'")
    status = echo.submit(range(count)).status()
    assert (status.state, status.total, status.started_at is None) == (state, count, state == "pending")
    assert [position for (position,) in query(url, "SELECT position FROM fanout.queue ORDER BY rank")] == positions


def test_a_small_task_behind_waiting_work_is_announced_only_from_a_callers_transaction(app, echo, engine, url):
    HandWorker(app)
    with closing(psycopg2.connect(url)) as ears:
        ears.autocommit = True
        ears.cursor().execute("LISTEN fanout_work")

        def heard():
            ears.cursor().execute("NOTIFY fanout_work, 'end'")
            return [ears.notifies.pop(0).payload for _ in list(ears.notifies)][:-1]

        echo.submit([1])
        assert heard() == ["default"]
        echo.submit([2])
        assert heard() == []
        with engine.begin() as connection:
            echo.submit([3], connection=connection)
        assert heard() == ["default"]


def test_a_refusal_leaves_the_callers_transaction_usable(echo, engine, url):
    echo.submit([1], key="taken")
    with engine.begin() as connection:
        connection.execute(sqlalchemy.text("CREATE TABLE mine AS SELECT 1"))
        with pytest.raises(InvalidInput):
            echo.submit([Item("a"), Item("a")], connection=connection)
        with pytest.raises(Conflict):
            echo.submit([1], key="taken", params={"other": 1}, connection=connection)
    assert query(url, "SELECT * FROM mine") == [(1,)]


def test_no_transaction_is_open_while_the_callers_items_are_read(echo, url):
    def items():
        yield from range(11_000)
        yield query(url, "SELECT state FROM pg_stat_activity WHERE datname = current_database() AND state ~ 'transac'")

    assert list(echo.submit(items()).items())[-1].data == []


@pytest.mark.parametrize("count", [3, 6000])
def test_one_key_from_eight_threads_makes_one_task(app, echo, url, count):
    app.backend.unchecked.resize(8)
    together = threading.Barrier(8)

    def submit(_):
        together.wait()
        return echo.submit(range(count), key="nightly", params={"day": 1}).id

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(submit, range(8)))) == 1
    assert query(url, STORED) == [(1, count, 1)]


def test_a_key_is_for_one_job_and_one_set_of_params(app, echo):
    first = echo.submit([1], key="k", params={"a": 1, "b": 2})
    assert echo.submit([1], key="k", params={"b": 2, "a": 1}) == first
    assert app.job("other")(lambda item, ctx: None).submit([1], key="k") != first
    with pytest.raises(Conflict, match=f"'k' belongs to task {first.id}"):
        echo.submit([1], key="k", params={"a": True, "b": 2})


def test_children_see_the_data_that_the_manager_froze(app, tmp_path):
    source = tmp_path / "source.txt"
    source.write_text("one\ntwo\nthree")
    app.queue("single", concurrency=1)

    @app.job("frozen", queue="single")
    def frozen(item, ctx):
        source.unlink(missing_ok=True)
        return [item.data, ctx.params.pop("suffix")]

    frozen.items(lambda params: source.read_text().split())
    with inline_worker(app):
        task = frozen.submit(params={"suffix": "!"})
        task.wait(60)
    assert [item.result for item in task.items()] == [["one", "!"], ["two", "!"], ["three", "!"]]


def test_keys_are_given_or_are_positions(echo):
    task = echo.submit(["bare", Item("named", 1), Item(data=2), {"key": "not a key"}])
    assert [(item.key, item.data, item.state, item.attempts) for item in task.items()] == [
        ("0", "bare", "pending", 0),
        ("named", 1, "pending", 0),
        ("2", 2, "pending", 0),
        ("3", {"key": "not a key"}, "pending", 0),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"items": [Item("a"), Item("b"), Item("a")]}, "the key 'a' occurs twice"),
        ({"items": [1, Item("0")]}, "the key '0' occurs twice"),
        ({"items": [*range(45_000), Item("17")]}, "the key '17' occurs twice"),
        ({"items": [Item(7)]}, "a key must be a string, not int"),
        ({"items": [Item("a\0")]}, "holds a NUL"),
        ({"items": [Item("é" * 513)]}, "longer than 1,024 bytes"),
        ({"items": [1, "x" * 4_194_303]}, "item '1': its data is 4,194,305 bytes as JSON, over the limit of 4,194,304"),
        ({"items": ["中" * 1_400_000]}, "4,200,002 bytes"),
        ({"items": [nested(101)]}, "nested more than 100 levels"),
        ({"items": [nested(100_000)]}, "nested more than 100 levels"),
        ({"items": [float("nan")]}, "is not JSON"),
        ({"items": [Item("raw", b"1")]}, "item 'raw': its data is not JSON"),
        ({"items": "papers.csv"}, "items must be a list or a generator of items, not str"),
        ({"items": {"a": 1}}, "not dict"),
        ({"items": range(10_000_001)}, "at most 10,000,000 items"),
        ({"items": None}, "has no `items` function"),
        ({"params": {"a": "x" * 65_536}}, "params is 65,544 bytes"),
        ({"params": [1]}, "params must be a dict"),
        ({"key": ""}, "cannot be empty"),
        ({"priority": 2**31}, "priority must be a whole number"),
        ({"max_failed": "150%"}, "max_failed must be a count or a share"),
        ({"max_failed": -1}, "max_failed must be a whole number"),
        ({"connection": object()}, "must be a SQLAlchemy Connection or Session"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_stores_nothing(echo, url, arguments, message):
    with pytest.raises(InvalidInput, match=message):
        echo.submit(**{"items": [1]} | arguments)
    assert query(url, STORED) == [(0, 0, 0)]


def test_values_at_the_limits_are_taken(app, echo):
    items = [Item("é" * 512, "x" * 65_534), Item("deep", nested(100)), Item("wide", [[]] * 500)]
    with inline_worker(app):
        task = echo.submit(items)
        task.wait(60)
    assert [Item(item.key, item.result) for item in task.items()] == items


def test_an_endless_generator_meets_the_limit_on_items(echo, monkeypatch):
    monkeypatch.setattr(spooling, "MAX_ITEMS", 7000)
    with pytest.raises(InvalidInput, match="at most 7,000 items"):
        echo.submit(iter(int, 1))


def test_a_repeated_key_in_a_listing_fails_the_task_at_once(app, echo):
    listings = []
    echo.items(lambda params: listings.append(1) or [Item("a"), Item("a")])
    with inline_worker(app):
        status = echo.submit().wait(60)
    assert (status.state, status.error, listings) == ("failed", "the key 'a' occurs twice in this task", [1])


def test_a_param_that_was_not_given_fails_at_once_and_is_named(app):
    job = app.job("needy", backoff=600)(lambda item, ctx: ctx.params["question"])
    job.items(lambda params: params["folder"])
    with inline_worker(app):
        assert job.submit().wait(60).error == "the task has no param 'folder'"
        (task := job.submit([1])).wait(60)
    assert [(item.error, item.attempts) for item in task.items()] == [("the task has no param 'question'", 1)]


def test_a_listing_may_be_async(app, echo):
    @echo.items
    async def listing(params):
        for number in range(params["count"]):
            yield number

    with inline_worker(app):
        assert echo.submit(params={"count": 3}).wait(60).succeeded == 3


def test_a_program_without_the_code_submits_what_a_worker_has_declared(app, echo, url):
    with closing(Fanout(url)) as stranger:
        with pytest.raises(UnknownJob, match="unknown job 'echo'; known jobs: none"):
            stranger.submit("echo", [1])
        with inline_worker(app):
            echo.submit([]).wait(60)
            assert stranger.submit("echo", [1]).wait(60).succeeded == 1
        with pytest.raises(UnknownJob, match="unknown job 'ehco'; known jobs: echo"):
            stranger.submit("ehco", [1])


def test_tasks_are_found_by_id_job_and_state(app, echo):
    submitted = [echo.submit([]) for _ in range(105)]
    submitted[3].cancel()
    assert list(app.tasks()) == submitted[::-1]
    assert list(app.tasks(limit=2)) == submitted[:-3:-1]
    assert list(app.tasks(state="cancelled", job="echo")) == [app.task(submitted[3].id)]
    assert list(app.tasks(job="other")) == []
    for wrong in ("999", "", "1; DROP", "9" * 30, "0a8e6d0c-55f1-4d0a-9d0b-3f1f6a1c2b7e"):
        with pytest.raises(NotFound):
            app.task(wrong)
    with pytest.raises(TimeoutError, match="it is pending"):
        submitted[0].wait(0.01)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_items(echo, monkeypatch):
    # Tracing is slow, so the buffers are shrunk until a small task overflows them.
    monkeypatch.setattr(spooling, "_BATCH_ITEMS", 200)
    monkeypatch.setattr(spooling, "_KEYS_IN_MEMORY", 500)
    monkeypatch.setattr(spooling, "_SPOOL_IN_MEMORY", 10_000)

    def peak_for(count):
        tracemalloc.start()
        try:
            task = echo.submit(Item(f"document-{number}", "x" * 200) for number in range(count))
            assert sum(1 for _ in task.items()) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_for(12_000) < peak_for(3000) * 1.25
