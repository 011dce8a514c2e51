"""Steps with a key, the cache, and typed values and params."""

import dataclasses
import datetime
import enum
import os
import subprocess
import sys
import uuid
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import numpy
import pytest
from pydantic import BaseModel, Field, SecretStr

from fanout_core import Fanout, InvalidInput, PermanentError
from fanout_core.model import conversion
from fanout_core.store.run import steps
from fanout_core.testing import ItemRun, call_handler
from fanout_core.upkeep import sweep


class Answer(BaseModel):
    text: str
    on: datetime.date = datetime.date(2020, 2, 29)


class Question(BaseModel):
    text: str = Field(min_length=3)
    pages: int = 5
    token: SecretStr | None = None


@dataclasses.dataclass
class Point:
    x: Decimal


class Colour(enum.Enum):
    RED = "red"


def asker(app, calls, name="ask", cache=3600):
    @app.job(name, params=Question, backoff=0)
    async def ask(item, ctx):
        async def call():
            calls.append((ctx.params.text, item.data))
            ctx.spend(usd=1)
            return Answer(text=f"{ctx.params.text} {item.data} #{len(calls)}")

        answer = await ctx.astep("ask", call, key=[ctx.params, item.data], cache=cache, returns=Answer)
        return [answer.text, answer.on.year]

    return ask


def test_only_new_calls_are_paid_and_neither_groups_nor_jobs_share(app, start):
    calls = []
    job, other = asker(app, calls), asker(app, calls, "other")
    start()

    def paid(job, items, text="why", **options):
        status = job.submit(items, params=Question(text=text), **options).wait(60)
        assert status.succeeded == len(items)
        return status.spent.get("usd", 0)

    assert [paid(job, range(20)), paid(job, range(25)), paid(job, range(25), "how")] == [20, 5, 25]
    assert [paid(job, [1], group=group) for group in "abab"] == [1, 1, 0, 0]
    assert paid(other, [1]) == 1
    assert [steps.clear_cache(app.backend.db, *which) for which in [("ask", "no"), ("other", None)]] == [0, 1]
    assert [paid(other, [1]), paid(job, [1])] == [1, 0]
    assert len(calls) == 54


def test_a_replay_outlives_the_cache_and_the_sweeper_drops_what_has_expired(app, start, fleet):
    calls = []

    @app.job("ask", backoff=0)
    def ask(item, ctx):
        value = ctx.step("ask", lambda: calls.append(1) or len(calls), key="same", cache=3600)
        if item.data == "expires" and ctx.attempt == 1:
            fleet.query("UPDATE fanout.cache SET expires_at = now() RETURNING 1")
            raise ConnectionError
        return value

    start()
    results = []
    for data in ("first", "expires", "later"):
        task = ask.submit([data])
        task.wait(60)
        results += [item.result for item in task.items()]
        assert sweep(app.backend.db).expired_steps == (data == "expires")
    assert results == [1, 1, 2]


def test_a_key_makes_a_new_step(app, start):
    @app.job("parts")
    def parts(item, ctx):
        return [ctx.step("part", lambda n=n: n, key=n % 2) for n in range(4)]

    start()
    task = parts.submit([1])
    task.wait(60)
    assert next(task.items()).result == call_handler(parts).result == [0, 1, 0, 1]


def test_the_test_helpers_spend_key_cache_and_type():
    calls, cache = [], {}
    job = asker(Fanout(), calls)
    run = ItemRun(job, "a", params={"text": "why"}, cache=cache)
    assert run.call() == run.call() == ["why a #1", 2020]
    assert (run.spent, run.steps) == ({"usd": 1}, {"ask": {"text": "why a #1", "on": "2020-02-29"}})
    assert call_handler(job, "a", params=Question(text="why"), cache=cache).spent == {}
    assert call_handler(job, "a", params={"text": "how"}, steps={"ask": Answer(text="given")}).result[0] == "given"
    assert len(calls) == 1


def test_a_value_that_does_not_fit_is_kept_and_not_cached():
    job = Fanout().job("ask")(lambda item, ctx: ctx.step("ask", lambda: {"text": 1}, key=1, cache=9, returns=Answer))
    run = ItemRun(job)
    with pytest.raises(PermanentError, match="does not fit `returns`: text: Input should be a valid string"):
        run.call()
    assert (run.steps, run.cache) == ({"ask": {"text": 1}}, {})


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"cache": 60}, "needs a `key`"),
        ({"key": 1, "cache": -1}, "cache must"),
        ({"key": {"client": object()}}, "client is of type object"),
        ({"returns": type(sys.stdout)}, "returns must be a type"),
    ],
)
def test_a_bad_step_is_refused_before_its_call(options, text):
    job = Fanout().job("ask")(lambda item, ctx: ctx.step("ask", pytest.fail, **options))
    with pytest.raises(PermanentError, match=text):
        call_handler(job)


KEY = """
from pydantic import BaseModel
from fanout_core.model.conversion import digest
class Tags(BaseModel):
    names: set[str]
words = "one two three four five".split()
print(digest([dict.fromkeys(set(words), 1.5), set(words), Tags(names=words), b"bytes", None, {1: frozenset(words)}]))
"""


def test_keys_are_the_same_in_every_process_and_release():
    digests = {
        subprocess.check_output([sys.executable, "-c", KEY], env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    }
    assert digests == {"8d0357b6b5f1b4b329d3f19f2ca7c89b105e55de356579eeeb066af6c971653f\n"}
    distinct = [1, "1", [1], [[1]], {"1": 1}, {1: 1}, b"1", True, ["a", "b"], ["b", "a"], "a,b", Answer(text="a")]
    assert len({conversion.digest(key) for key in distinct}) == len(distinct)


def test_python_values_are_stored_in_their_json_form(app, start):
    day, some_id = datetime.date(2026, 1, 2), uuid.UUID(int=1)
    value = {
        "model": Answer(text="a"),
        "others": (Point(Decimal("0.10")), day, some_id, Path("a/b"), Colour.RED, {"b", "a"}, {day: 1, Colour.RED: 2}),
        "numpy": [numpy.arange(2), numpy.float32(0.5), numpy.int64(3), numpy.bool_(True), numpy.datetime64(day, "ns")],
    }
    stored = {
        "model": {"text": "a", "on": "2020-02-29"},
        "others": [{"x": "0.10"}, "2026-01-02", str(some_id), "a/b", "red", ["a", "b"], {"2026-01-02": 1, "red": 2}],
        "numpy": [[0, 1], 0.5, 3, True, "2026-01-02T00:00:00.000000000"],
    }
    job = app.job("echo")(lambda item, ctx: [item.data, ctx.params, ctx.step("step", lambda: value), value])
    start()
    task = job.submit([value], params=value)
    task.wait(60)
    assert next(task.items()).result == [stored] * 4


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"pages": [1, {"image": b"x"}]}, r"pages\[1\].image is bytes; decode"),
        ({"point": Point(float("nan"))}, "point.x is nan; use None"),
        ([object()], r"\[0\] is of type object; make it"),
        ({"rows": (n for n in [1])}, "rows is of type generator"),
        ({"grid": {(1, 2): 3}}, "grid has a key of type tuple; use strings"),
    ],
)
def test_a_refusal_names_the_field_and_the_remedy(value, text):
    with pytest.raises(PermanentError, match=text):
        call_handler(Fanout().job("echo")(lambda item, ctx: value))


def test_params_are_checked_with_the_jobs_code_and_without_it(app, url, start):
    job = app.job("ask", params=Question)(lambda item, ctx: [item.data, ctx.params.pages])
    job.items(lambda params: [params.text])
    start()
    assert job.submit(params={"text": "why"}, key="first").wait(60).params == {"text": "why", "pages": 5, "token": None}
    with closing(Fanout(url)) as bare:
        for client in (app, bare):
            for params, field in [({}, "text"), ({"text": "a"}, "text"), ({"text": "why", "page": 1}, "page")]:
                with pytest.raises(InvalidInput, match=f"do not fit the job: {field}: ") as refusal:
                    client.submit("ask", params=params)
                assert list(refusal.value.faults) == [field]
        task = bare.submit("ask", params={"text": "why"}, key="first")
        assert [item.result for item in task.items()] == [["why", 5]]
    with pytest.raises(InvalidInput, match="token: a secret is not stored") as refusal:
        job.submit(params={"text": "why", "token": "hunter2"})
    assert "hunter2" not in str(refusal.value)
    assert len(list(app.tasks())) == 1
    with pytest.raises(InvalidInput, match="pydantic model class"):
        app.job("other", params=dict)
