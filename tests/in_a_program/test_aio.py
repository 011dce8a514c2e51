"""Waiting and following, from threads and from asyncio."""

import asyncio
import inspect
import threading

import pytest
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from fanout_core import AsyncFanout, AsyncJob, AsyncTask, Fanout, InvalidInput, Item, ItemsIgnored, Job, NotFound, Task
from fanout_core.store.task import events, tasks
from fanout_core.supervisor.inline import inline_worker
from tests.support.postgres import query
from tests.support.waiting import wait_until

DECLARATIONS = {
    Fanout: {"queue", "limit", "provider", "schedule", "job"},
    Job: {"items", "on_item", "on_finish", "on_pause", "workbook", "unavailable"},
    Task: set(),
}


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


@pytest.mark.parametrize(("plain", "awaited"), [(Fanout, AsyncFanout), (Job, AsyncJob), (Task, AsyncTask)])
def test_every_public_name_has_a_form_for_asyncio_with_the_same_arguments(plain, awaited):
    def arguments(method):
        return [(each.name, each.kind, each.default) for each in inspect.signature(method).parameters.values()]

    for name in {name for name in vars(plain) if name[0] != "_"} - DECLARATIONS[plain] - {"aio"}:
        assert hasattr(awaited, name), f"add {name} to {awaited.__name__} in api/aio.py"
        if inspect.isfunction(method := getattr(plain, name)):
            assert arguments(getattr(awaited, name)) == arguments(method)


def test_wait_says_why_and_stops_on_a_pause_and_items_follow_in_order(app):
    gates = [threading.Event() for _ in range(4)]
    job = app.job("work", retries=0)(lambda item, ctx: gates[item.data].wait(30) / item.data)
    task = job.submit(range(4))
    with pytest.raises(TimeoutError, match="no worker is serving the queue default"):
        task.wait(0.05)
    with pytest.raises(InvalidInput, match="none would be pending"):
        task.items("pending", follow=True)

    followed = task.items(follow=True)
    with inline_worker(app, threads=3):
        wait_until(lambda: len(list(task.items("processing"))) == 3)
        task.pause()
        gates[0].set()
        gates[2].set()
        assert next(followed).state == "failed"
        with pytest.raises(TimeoutError, match="paused"):
            task.wait(0.05, stop_on_pause=True)  # One item still runs.
        threading.Timer(0.05, gates[1].set).start()
        status = task.wait(30, stop_on_pause=True)
        assert (status.state, status.succeeded, status.failed) == ("paused", 2, 1)
        task.resume()
        threading.Timer(0.05, gates[3].set).start()
        assert [record.key for record in followed] == ["1", "2", "3"]
    assert [record.key for record in task.items("failed", follow=True)] == ["0"]


def test_a_tasks_life_from_asyncio(app):
    gate = threading.Event()
    job = app.job("work")(lambda item, ctx: gate.wait(30) and item.data * ctx.params["by"])

    async def numbers():
        for number in range(3):
            yield number

    async def collect(stream):
        return [each async for each in stream]

    async def life():
        task = await job.aio.submit(numbers(), params={"by": 2})
        assert await app.aio.task(task.id) == task and await task.params == {"by": 2}
        with pytest.raises(TimeoutError, match="no worker"):
            await task.wait(0.05)
        resting = asyncio.create_task(task.wait(stop_on_pause=True))
        running = asyncio.create_task(task.run(threads=1, progress=False))
        await until(lambda: list(task.sync.items("processing")))
        running.cancel()
        await until(lambda: task.sync.status().state == "paused")
        gate.set()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert (await resting).succeeded == 1

        streams = asyncio.gather(collect(task.items(follow=True)), collect(task.events()), app.aio.wait([task]))
        other, _ = await asyncio.gather(job.aio.run([5], params={"by": 3}), task.run())
        records, seen, [status] = await streams
        assert [record.result for record in records] == [0, 2, 4] and status.succeeded == 3
        assert (seen[0].kind, seen[-1].kind, seen[-1].data["succeeded"]) == ("progress", "done", 3)
        assert (await other.item("0")).result == 15 and await collect(app.aio.tasks()) == [other, task]
        await task.delete()
        for gone in (task.wait(), collect(task.events()), collect(task.items(follow=True))):
            with pytest.raises(NotFound):
                await gone

    asyncio.run(life())


def test_a_second_interrupt_cancels_async_handlers_and_charges_them_nothing(app, caplog):
    app.queue("calls", per_process=3)
    started, unwound = [], []

    @app.job("call", "calls")
    async def call(item, ctx):
        started.append(item.key)
        try:
            await asyncio.sleep(600 if len(started) <= 3 else 0)
        finally:
            unwound.append(item.key)

    async def interrupt_twice():
        task = await call.aio.submit(range(3))
        running = asyncio.create_task(task.run())
        await until(lambda: len(started) == 3)
        running.cancel()
        await until(lambda: task.sync.status().state == "paused")
        running.cancel()
        await asyncio.wait([running])
        await until(lambda: len(unwound) == 3)
        return task.sync

    task = asyncio.run(interrupt_twice()).run()
    assert [(record.state, record.attempts) for record in task.items()] == [("succeeded", 1)] * 3
    assert "item_retrying" not in caplog.text


def test_it_submits_in_an_async_transaction(app, url):
    job = app.job("work")(lambda item, ctx: None)
    awkward = [Item('a"\\{,}:b %s', {"text": 'NULL, "中文" \\'}), Item("NULL", None)]

    async def submit():
        engine = create_async_engine(make_url(url).set(drivername="postgresql+asyncpg"))
        async with AsyncSession(engine) as session:
            await job.aio.submit(range(6000), connection=session)
            await session.rollback()
            options = {"key": "k", "max_failed": "0.1%", "budget": {"usd": 5}, "group": "g", "params": {"a": 1}}
            first = await app.aio.submit("work", awkward, connection=session, **options)
            assert list(app.tasks()) == []
            await session.commit()
        async with engine.begin() as connection:
            with pytest.raises(ItemsIgnored):
                await job.aio.submit([1, 2], connection=connection, **options)
            assert await job.aio.submit(awkward, connection=connection, **options | {"budget": {"usd": 6}}) == first
            second = await first.rerun(connection=connection)
            large = await job.aio.submit(range(6000), connection=connection)
            with pytest.raises(InvalidInput, match="an async one"):
                job.submit([1], connection=connection)
        await engine.dispose()
        return second.sync, large.sync

    second, large = asyncio.run(submit())
    assert [Item(record.key, record.data) for record in second.items()] == awkward
    assert query(url, "SELECT max_failed_percent::text FROM fanout.task WHERE id = %s", [second.id]) == [("0.1",)]
    assert large.status().total == 6000 and len(list(app.tasks())) == 3


def test_500_clients_follow_paused_tasks_and_leave_nothing_behind(app, url, monkeypatch):
    job = app.job("work")(lambda item, ctx: None)
    paused = [job.submit([1]).aio for _ in range(5)]
    for task in paused:
        task.sync.pause()
    statuses, readings, status, read = [], [], tasks.status, events.read
    monkeypatch.setattr(tasks, "status", lambda *given: statuses.append(1) or status(*given))
    monkeypatch.setattr(events, "read", lambda *given: readings.append(1) or read(*given))

    async def client(number):
        task = paused[number % 5]
        if number % 3 == 0:
            await task.wait()
        async for _ in task.events() if number % 3 == 1 else task.items(follow=True):
            pass

    def subscribers():
        return [feed.subscribers for feed in list(app.backend.feeds._feeds.values())]

    async def host():
        threads = threading.active_count()
        clients = [asyncio.create_task(client(number)) for number in range(500)]
        await until(lambda: subscribers() == [100] * 5)
        assert (await paused[0].status()).state == "paused"
        assert threading.active_count() <= threads + 24

        def only_the_feeds_read():
            before = len(statuses), len(readings)
            wait_until(lambda: len(readings) >= before[1] + 5)
            return len(statuses) == before[0]

        await until(only_the_feeds_read)
        backends = query(url, "SELECT backend_type FROM pg_stat_activity WHERE datname = current_database()")
        assert 1 < backends.count(("client backend",)) <= 9  # Autovacuum's processes are listed too.
        assert not any(each.done() for each in clients)
        for each in clients:
            each.cancel()
        await asyncio.wait(clients)
        await until(lambda: not app.backend.listener._subscribers)
        assert subscribers() == [] and asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(host())
