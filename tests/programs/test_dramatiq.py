"""A plain Dramatiq program gives the same results on `app.broker` as on Dramatiq's own stub broker."""

import asyncio
import threading
import time
from collections import defaultdict
from contextlib import contextmanager

import dramatiq
import pytest
from dramatiq import middleware
from dramatiq.brokers.stub import StubBroker
from dramatiq.rate_limits.backends import StubBackend as StubLimits
from dramatiq.results import ResultFailure, Results
from dramatiq.results.backends import StubBackend

from fanout_core.supervisor.inline import inline_worker
from tests.support.postgres import query
from tests.support.waiting import wait_until


@contextmanager
def running(broker):
    broker.emit_after("process_boot")
    worker = dramatiq.Worker(broker, worker_threads=4, worker_timeout=20)
    worker.start()
    try:
        yield worker
    finally:
        worker.stop(10_000)


class Hooks(dramatiq.Middleware):
    """Notes the hooks that each actor's messages pass through."""

    def __init__(self):
        self.seen = defaultdict(list)

    def before_enqueue(self, broker, message, delay):
        message.options.setdefault("trace", "t-1")

    def before_process_message(self, broker, message):
        self.seen[message.actor_name].append(("before", message.options["trace"], message.options.get("retries")))
        if message.actor_name == "skipped":
            raise middleware.SkipMessage
        if message.actor_name == "refused":
            message.fail()

    def after_process_message(self, broker, message, *, result=None, exception=None):
        self.seen[message.actor_name].append(("after", result, type(exception).__name__, message.failed))

    def after_skip_message(self, broker, message):
        self.seen[message.actor_name].append("skip")

    def after_nack(self, broker, message):
        self.seen[message.actor_name].append("nack")


def program(broker):
    hooks, calls, busy = Hooks(), [], threading.Event()
    for each in (
        middleware.AsyncIO(),
        middleware.CurrentMessage(),
        middleware.GroupCallbacks(StubLimits()),
        Results(backend=StubBackend(), store_results=True),
        hooks,
    ):
        broker.add_middleware(each)

    def actor(name, fn, **options):
        return dramatiq.actor(fn, actor_name=name, broker=broker, **{"max_retries": 0, "min_backoff": 1} | options)

    def fail():
        raise KeyError("no")

    def spin():
        busy.set()
        while True:
            time.sleep(0.005)

    async def own_name():
        await asyncio.sleep(0)
        return middleware.CurrentMessage.get_current_message().actor_name

    for name in ("succeeded", "failed", "exhausted", "grouped"):
        actor(name, lambda *arguments, name=name: calls.append((name, *arguments[1:])))
    first, second = actor("first", lambda: 2), actor("second", lambda n: n * 3, queue_name="other")
    messages = [
        actor("plain", lambda *args, **kwargs: [args, kwargs], on_success="succeeded").send(1, "\0", a=None),
        actor("async", own_name).send(),
        actor("retried", fail, max_retries=2, on_retry_exhausted="exhausted").send(),
        actor("conditional", fail, retry_when=lambda retries, error: retries < 1).send(),
        actor("expected", fail, max_retries=5, throws=KeyError, on_failure="failed").send(),
        actor("late", lambda: 1).send_with_options(delay=20),
        actor("old", lambda: 1, max_age=1).send_with_options(delay=20),
        actor("skipped", lambda: 1).send(),
        actor("refused", lambda: 1).send(),
        dramatiq.pipeline([first.message(), second.message()], broker=broker).run().messages[-1],
    ]
    group = dramatiq.group([actor(f"member_{n}", lambda: None).message() for n in range(3)], broker=broker)
    group.add_completion_callback(broker.get_actor("grouped").message())
    group.run()
    limited = actor("limited", spin, time_limit=50)
    notified = actor("notified", spin, notify_shutdown=True)

    def outcome(message):
        try:
            return message.get_result(backend=broker.get_results_backend(), block=True, timeout=30_000)
        except ResultFailure as failure:
            return failure.orig_exc_type

    with running(broker) as worker:
        outcomes = [outcome(message) for message in [*messages, limited.send()]]
        wait_until(lambda: len(calls) == 4)
        worker.pause()
        busy.clear()
        notified.send()
        assert not busy.wait(0.1)
        worker.resume()
        assert busy.wait(30)
    return outcomes, sorted(calls), hooks.seen


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_program_behaves_as_on_dramatiqs_own_broker(app, caplog):
    stub = StubBroker([kind() for kind in middleware.default_middleware if kind is not middleware.Prometheus])
    expected = program(stub)
    assert expected[0][:3] == [[[1, "\0"], {"a": None}], "async", "KeyError"]
    assert program(app.broker) == expected
    assert [record.getMessage() for record in caplog.records if record.levelname == "CRITICAL"] == []


def test_an_actors_exception_is_its_result_even_once_its_message_is_settled(app, url):
    class Slow(dramatiq.Middleware):
        def after_nack(self, broker, message):
            wait_until(lambda: query(url, "SELECT state::text FROM fanout.queue") == [("rejected",)])

    app.broker.add_middleware(Slow())
    actor = dramatiq.actor(lambda: 1 / 0, actor_name="divide", broker=app.broker, max_retries=0, store_results=True)
    with inline_worker(app), pytest.raises(ResultFailure, match="ZeroDivisionError"):
        actor.send().get_result(backend=app.broker.get_results_backend(), block=True, timeout=10_000)


def test_a_retry_that_cannot_be_stored_rejects_its_message(app, url):
    @dramatiq.actor(broker=app.broker)
    def never():
        raise dramatiq.Retry(delay=float("inf"))

    never.send()
    with inline_worker(app):
        wait_until(lambda: query(url, "SELECT state::text FROM fanout.queue") == [("rejected",)])


def test_an_async_actor_that_raises_timeout_error_fails(app):
    @dramatiq.actor(broker=app.broker, max_retries=0, store_results=True)
    async def impatient():
        await asyncio.wait_for(asyncio.Event().wait(), 0)

    with inline_worker(app), pytest.raises(ResultFailure, match="raised TimeoutError"):
        impatient.send().get_result(backend=app.broker.get_results_backend(), block=True, timeout=20_000)
