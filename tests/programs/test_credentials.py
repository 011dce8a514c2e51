"""No credential that an error or a log line shows is stored or logged."""

import logging
from contextlib import contextmanager

import dramatiq
import pytest
import structlog
from dramatiq.results import ResultFailure

from fanout_core.supervisor.inline import inline_worker
from tests.support.postgres import tables_with
from tests.support.waiting import wait_until

SECRET = "Zq7xW2pL9vK4mN8rT3yB"
URL = f"https://llm.example/v1?key={SECRET}"
MASKED = "https://llm.example/v1?key=***"

LEAKING = f"""
import logging, threading, warnings, dramatiq, httpx, structlog
from fanout_core import PauseTask

URL = {URL!r}
app.limit("llm")

def fail():
    raise ConnectionError(URL)

@app.job("leak", retries=1, backoff=0)
def leak(item, ctx):
    ctx.log(f"by ctx {{URL}}", url=httpx.URL(URL), headers={{"x-api-key": {SECRET!r}}})
    structlog.get_logger().info("by structlog", url=httpx.URL(URL))
    logging.getLogger("library").warning("by logging %s", httpx.URL(URL))
    logging.getLogger("httpx2").info("HTTP Request: POST")
    thread = threading.Thread(target=fail)
    thread.start()
    thread.join()
    try:
        with ctx.limit("llm"):
            fail()
    except ConnectionError as error:
        logging.getLogger("library").exception("caught")
        structlog.get_logger().exception("caught")
        raise RuntimeError(f"wrapped {{URL}}") from error

@leak.on_item
def hook(record, connection):
    fail()

@leak.on_finish
def finish(task, ctx):
    fail()

@app.job("pauses")
def pauses(item, ctx):
    raise PauseTask(URL)

@app.job("lists", manager_retries=0)
def lists(item, ctx): ...

@lists.items
def listing(params):
    fail()
"""
OWN_SET_UP = """
logging.basicConfig(format="MINE %(message)s", level=logging.INFO)
structlog.configure(processors=[structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)])
"""


@pytest.mark.slow
@pytest.mark.parametrize("set_up", ["", OWN_SET_UP], ids=["default", "own"])
def test_a_worker_stores_and_logs_none(fleet, program, set_up):
    program(LEAKING + set_up)
    worker = fleet.worker(ready=False)
    wait_until(lambda: len(fleet.query("SELECT name FROM fanout.job")) == 3, 60, fleet.output)
    leak, pauses, lists = (fleet.client.submit(*each) for each in [("leak", [1]), ("pauses", [1]), ("lists", None)])

    assert MASKED in leak.wait(60).finish_error
    assert MASKED in lists.wait(60).error
    assert pauses.wait(60, stop_on_pause=True).error == MASKED
    [record] = leak.items()
    assert (record.error, record.on_item_error) == (f"RuntimeError: wrapped {MASKED}", f"ConnectionError: {MASKED}")
    assert worker.terminate() == 0
    logged = worker.stdout + worker.stderr
    assert (SECRET in logged, tables_with(fleet.url, SECRET)) == (False, set())
    assert tables_with(fleet.url, f"by ctx {MASKED}") == {"event"}
    assert all(part in logged for part in (f"by logging {MASKED}", "by structlog", "Exception in thread", "caught"))
    assert "HTTP Request" not in logged


def test_a_script_logs_one_line_for_a_retry_and_a_traceback_only_at_the_end(app, caplog):
    caplog.set_level(logging.INFO)

    @app.job("flaky", retries=2, backoff=0)
    def flaky(item, ctx):
        logging.getLogger("httpx2").info("HTTP Request: POST")
        raise ValueError(URL)

    with structlog_unset():
        assert flaky.run([1], progress=False).status().failed == 1

    lines = [each.getMessage() for each in caplog.records]
    assert [len(line.splitlines()) for line in lines if "item_retrying" in line] == [1, 1]
    assert ["Traceback" in line for line in lines if "item_failed" in line] == [True]
    assert SECRET not in caplog.text and "HTTP Request" not in caplog.text


def test_an_ordinary_actors_error_is_masked_and_its_arguments_are_not(url, app, caplog):
    calls, told = [], []

    @dramatiq.actor(broker=app.broker)
    def tell(message, detail):
        told.append(detail)

    options = {"max_retries": 1, "min_backoff": 1, "max_backoff": 1, "store_results": True}

    @dramatiq.actor(broker=app.broker, on_failure="tell", on_retry_exhausted="tell", **options)
    def fetch(given):
        calls.append(given)
        raise ValueError(URL)

    with structlog_unset(), inline_worker(app):
        message = fetch.send("https://a.example/?sig=needed")
        app.broker.join("default", timeout=60_000)

    assert calls == ["https://a.example/?sig=needed"] * 2
    assert told.count({"type": "ValueError", "message": MASKED}) == 2 and len(told) == 3
    with pytest.raises(ResultFailure, match=r"key=\*\*\*"):
        message.get_result(backend=app.broker.get_results_backend())
    assert (SECRET in caplog.text, tables_with(url, SECRET)) == (False, set())
    assert (caplog.text.count("message_retrying"), caplog.text.count("Traceback")) == (1, 1)


def test_a_command_that_fails_shows_none(fleet, program):
    program(f"raise ConnectionError({URL!r})")
    failed = fleet.run("tasks")
    assert (failed.returncode, MASKED in failed.stderr, SECRET in failed.stderr) == (1, True, False)


@contextmanager
def structlog_unset():
    """Whatever an earlier test in this process has left."""
    structlog.reset_defaults()
    yield
    structlog.reset_defaults()
