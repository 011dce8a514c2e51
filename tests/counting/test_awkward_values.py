"""Whatever a handler returns or raises, that item alone gets a clear outcome."""

import sys
import urllib.error

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fanout_core import Item
from fanout_core.runtime.policy import Policy
from fanout_core.store.connection import arrays
from fanout_core.supervisor.inline import inline_worker
from tests.support.postgres import query


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


class Invalid(Exception):
    pass


def throw(error):
    raise error


def circular():
    value = []
    value.append(value)
    return value


AWKWARD_TEXT = "nul \0, lone \ud800, quote \" ' , slash \\ \\u0000, {brace}, %s %(x)s, NULL, 中文\n"

# What a handler does, and then its result, or else the attempts that it gets and a part of its error.
RETURNS = {"text": AWKWARD_TEXT, "numbers": [10**40, 1e-320, -0.0], "order": {"z": 1, "a": 2}, "none": None}
FAILS = {
    "object": (object, 1, "the result is not JSON: it is of type object"),
    "bytes": (lambda: b"x", 1, "the result is not JSON: it is bytes"),
    "nan": (lambda: float("nan"), 1, "the result is not JSON"),
    "circular": (circular, 1, "the result is not JSON: Circular"),
    "tuple_keys": (lambda: {(1, 2): 3}, 1, "the result is not JSON: it has a key of type tuple"),
    "huge": (lambda: "x" * 4 * 1024 * 1024, 1, "over the limit of 4,194,304"),
    "nul_error": (lambda: throw(ValueError(AWKWARD_TEXT)), 2, "ValueError: nul \\x00, lone \\ud800"),
    "long_error": (lambda: throw(ValueError("中" * 1_000_000)), 2, "ValueError: 中中"),
    "unprintable": (lambda: throw(Unprintable()), 2, "Unprintable: (its text cannot be shown)"),
    "exit": (lambda: sys.exit(3), 2, "SystemExit: 3"),
    "interrupt": (lambda: throw(KeyboardInterrupt()), 2, "KeyboardInterrupt"),
    "missing_file": (lambda: throw(FileNotFoundError("a.pdf")), 1, "FileNotFoundError: a.pdf"),
    "declared": (lambda: throw(Invalid("no")), 1, "Invalid: no"),
    "http_404": (lambda: throw(urllib.error.HTTPError("", 404, "gone", {}, None)), 1, "404"),
    "http_503": (lambda: throw(urllib.error.HTTPError("", 503, "busy", {}, None)), 2, "503"),
}


def test_awkward_results_and_errors_affect_only_their_item(app, caplog):
    @app.job("awkward", retries=1, backoff=0, permanent=(Invalid,))
    def awkward(item, ctx):
        return FAILS[item.key][0]() if item.key in FAILS else RETURNS.get(item.key, "fine")

    with inline_worker(app):
        task = awkward.submit([*map(Item, RETURNS), *map(Item, FAILS), *range(50)])
        status = task.wait(60)

    assert (status.state, status.succeeded, status.failed) == ("completed", len(RETURNS) + 50, len(FAILS))
    records = {item.key: item for item in task.items()}
    assert {key: repr(records[key].result) for key in RETURNS} == {key: repr(RETURNS[key]) for key in RETURNS}
    for key, (_, attempts, text) in FAILS.items():
        assert (key, records[key].state, records[key].attempts) == (key, "failed", attempts)
        assert text in records[key].error
        assert len(records[key].error.encode()) <= 7000
    assert max(len(line.encode()) for line in caplog.messages) < 30_000


def test_a_row_that_the_database_refuses_does_not_fail_its_neighbours(app, url):
    query(url, "ALTER TABLE fanout.item ADD CONSTRAINT not_that CHECK (result::text <> '77')")
    app.queue("open", concurrency=None)
    runs = []
    echo = app.job("echo", queue="open")(lambda item, ctx: runs.append(item.data) or item.data)
    with inline_worker(app):
        task = echo.submit(range(200))
        assert task.wait(60).succeeded == 199
    [failed] = task.items("failed")
    assert failed.key == "77"
    assert failed.error.startswith("its outcome cannot be stored: CheckViolation")
    assert sorted(runs) == list(range(200))


@pytest.mark.slow
def test_large_results_are_stored_and_read_back_in_small_pages(app):
    big = app.job("big")(lambda item, ctx: str(item.data) * (4 * 1024 * 1024 - 2))
    with inline_worker(app):
        task = big.submit(range(6))
        assert task.wait(60).succeeded == 6
    assert [(item.result[0], len(item.result)) for item in task.items()] == [(str(n), 4194302) for n in range(6)]


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.none() | st.text(st.sampled_from("\"\\{},' %NUL\n中")) | st.just("NULL")))
def test_any_text_survives_an_array_literal(app, values):
    assert app.backend.db.rows("SELECT %(values)s::text[]", {"values": arrays.texts(values)}) == [(values,)]


@pytest.mark.parametrize(("attempt", "about"), [(1, 10), (2, 20), (3, 40), (5000, 3600)])
def test_backoff_doubles_with_jitter_up_to_an_hour(attempt, about):
    delays = {Policy(timeout=1, retries=5000, backoff=10).after_error(attempt)[1] for _ in range(20)}
    assert len(delays) > 1
    assert all(0.8 * about <= delay <= 1.2 * about for delay in delays)
