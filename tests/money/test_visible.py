"""Spending, budgets, samples, the cache and typed params in commands, HTTP, exports, metrics and `waiting`."""

import csv
import io
import json
import shlex
from contextlib import closing
from datetime import date
from decimal import Decimal
from enum import Enum

import openpyxl
import pytest
from pydantic import BaseModel

from fanout_core import Fanout
from fanout_core.model import money, typed
from fanout_core.telemetry.cluster import ClusterCollector
from tests.support.metrics import collect
from tests.support.waiting import wait_until
from tests.watching.support import serving


@pytest.mark.slow
def test_run_tries_a_sample_stops_at_a_budget_and_says_how_to_go_on(fleet):
    def go_on(ended, *more):
        return fleet.run(*shlex.split(ended.stderr.splitlines()[-1])[1:], "--processes", 1, *more)

    fleet.environment["FANOUT_APP"] = "tests.money.app:app"
    options = [
        "--param",
        "count=40",
        "--budget",
        "usd=6.1",
        "--budget",
        "tokens=90000",
        "--sample",
        4,
        "--processes",
        1,
    ]
    tried = fleet.run("run", "priced", *options)
    assert (tried.returncode, len(tried.stdout.splitlines())) == (0, 4), tried.stderr
    assert "Spent 4,000 tokens, 1.20 usd. Projected for the whole task: 40,000 tokens, 12 usd." in tried.stderr

    stopped = go_on(tried)
    assert (stopped.returncode, stopped.stdout) == (1, "")
    assert "it has spent 6 of its budget of 6.1 usd" in stopped.stderr
    assert stopped.stderr.endswith("--budget tokens=90000 --budget usd=14 --app tests.money.app:app\n")
    shown = fleet.run("status", 1).stdout
    assert (
        "spent      20,000 tokens, 6 usd\nprojected  40,000 tokens, 12 usd\nbudget     90,000 tokens, 6.10 usd\n"
        in shown
    )

    ended = go_on(stopped)
    assert (ended.returncode, len(ended.stdout.splitlines())) == (0, 40)
    assert "spent 40,000 of 90,000 tokens, 12 of 14 usd" in ended.stderr
    assert fleet.run("cache", "clear", "--job", "priced", "--step", "ask").stdout == "Cleared 40 cached steps.\n"
    misspelt = fleet.run("run", "priced", "--param", "count=40", "--budget", "eur=1", "--sample", 1, "--processes", 1)
    assert "warning: the budget names eur, which no item has spent" in misspelt.stderr

    task = fleet.client.task(fleet.run("submit", "priced", *options[:-2]).stdout.strip())
    assert (task.params, task.status().sample) == ({"count": 40}, 4)
    fleet.run("resume", task.id, "--budget", "usd=2.5")
    assert task.status().budget == {"usd": Decimal("2.5")}
    assert "0 of 2.50 usd" in fleet.run("tasks").stdout


class Question(BaseModel):
    text: str
    pages: int = 1


def test_http_exports_and_metrics(app, start, fleet):
    @app.job("paid", params=Question)
    def paid(item, ctx):
        ctx.step("ask", lambda: ctx.spend(usd=1e-7, tokens=5), key=item.key, cache=60)
        return {"spent.usd": "mine"}

    start()
    new = {"job": "paid", "items": [{"data": n} for n in range(10)], "params": {"text": "?"}}
    with serving(app) as api, closing(ClusterCollector(app.backend.db)) as collector:
        assert api.get("/jobs").json()[0]["params_schema"] == Question.model_json_schema()
        refused = api.post("/tasks", json=new | {"params": {"pages": "many"}}).json()
        assert (refused["field"], set(refused["faults"])) == ("params", {"text", "pages"})
        for field, wrong in [("budget", {"usd": -1}), ("budget", {"usd": True}), ("budget", 5), ("sample", 0)]:
            assert api.post("/tasks", json=new | {field: wrong}).json()["field"] == field

        form = {"job": "paid", "params": '{"text": "?"}', "budget": '{"usd": 0.1, "tokens": "25"}', "sample": 2}
        answer = api.post("/tasks/upload", data=form, files={"file": ("a.txt", "x\n" * 10)}).json()
        task, path = app.task(answer["id"]), f"/tasks/{answer['id']}"
        wait_until(lambda: task.status().paused_by == "sample")
        assert {name: api.get(path).json()[name] for name in ("spent", "projected", "budget", "paused_by")} == {
            "spent": {"tokens": "10", "usd": "0.0000002"},
            "projected": {"tokens": "50", "usd": "0.000001"},
            "budget": {"tokens": "25", "usd": "0.1"},
            "paused_by": "sample",
        }
        api.post(f"{path}/resume")
        wait_until(lambda: task.status().paused_by == "budget")
        assert api.post(f"{path}/resume", json={"budget": {}}).json()["budget"] == {}
        assert task.wait(60).succeeded == 10
        assert api.get(f"{path}/items").json()["items"][0]["spent"] == {"tokens": "5", "usd": "0.0000001"}

        header, row, *_ = csv.reader(io.StringIO(api.get(f"{path}/results?format=csv").content.decode("utf-8-sig")))
        assert header[3:] == ["result.spent.usd", "spent.tokens", "spent.usd", "error", "attempts"]
        assert row[3:6] == ["mine", "5", "0.0000001"]
        sheet = openpyxl.load_workbook(io.BytesIO(api.get(f"{path}/results?format=xlsx").content)).active
        assert [cell.value for cell in sheet[2][3:6]] == ["mine", 5, 1e-7]

        assert api.post("/cache/clear?job=payed").json()["field"] == "job"
        assert api.post("/cache/clear?step=other").json() == {"cleared": 0}
        assert api.post("/cache/clear").json() == {"cleared": 10}

        task.delete()
        assert collect(collector)["fanout_spent_total{job_name=paid,name=tokens}"] == 50
        many = json.dumps({"paid": {f"name{n}": 1 for n in range(60)} | {"tokens": 1}})
        fleet.query("SELECT fanout.add_job_spending(%s, NULL)", [many])
        series = {name: value for name, value in collect(collector).items() if name.startswith("fanout_spent")}
        assert (len(series), series["fanout_spent_total{job_name=paid,name=tokens}"]) == (50, 51)


def test_waiting_names_a_budget_and_on_item(app, url, start, gate):
    def says(task, reason, text):
        wait_until(
            lambda: (why := task.waiting()) and why.reason == reason and text in why.message, message=task.waiting
        )

    @app.job("paid")
    def paid(item, ctx):
        ctx.spend(usd=item.data)
        if item.data == 0:
            gate.wait()

    hooked = app.job("hooked", backoff=600)(lambda item, ctx: None)
    hooked.on_item(lambda record, connection: 1 / record.data and gate.wait())
    start()
    says(paid.submit([0, 0], budget={"usd": 10}), "budget", "lets only 1 item run until more have finished")
    says(paid.submit([1, 0, 0], budget={"usd": 2}), "budget", "is kept for the 1 item now under way")
    says(hooked.submit([1]), "on_item", "are being handed to on_item")
    says(hooked.submit([0]), "on_item", "on_item has raised, and is tried again in")
    with closing(Fanout(url)) as newer:
        job = newer.job("paid")(lambda item, ctx: None)
        job.on_item(lambda record, connection: None)
        says(job.submit([1]), "unknown_job", "has the on_item of the job paid")


class Level(Enum):
    LOW = 1


class Typed(BaseModel):
    number: int | None = None
    share: float = 0
    flag: bool = False
    name: str | None = None
    price: Decimal = Decimal(0)
    day: date | None = None
    level: Level = Level.LOW
    words: list[str] = []
    sizes: set[int] = set()
    question: Question | None = None


@pytest.mark.parametrize("model", [Typed, None])
def test_typed_text_fits_with_the_jobs_code_and_without_it(model):
    def read(**texts):
        schema = typed.schema_of(Typed)
        stored = json.loads(typed.encode_params(typed.from_text(texts, schema), model, schema))
        return [stored[name] for name in texts]

    assert read(number="007", share=".5", flag="Yes", name="007", price="1.10") == [7, 0.5, True, "007", "1.10"]
    assert read(number="none", day="2026-01-31", level="1", name="null") == [None, "2026-01-31", 1, "null"]
    assert read(words="title, 12", sizes="3") == [["title", "12"], [3]]
    assert read(words='["a,b"]', question='{"text": "?", "pages": 2}') == [["a,b"], {"text": "?", "pages": 2}]
    for wrong in ("many", "nan", "1.5"):
        with pytest.raises(ValueError, match="number"):
            read(number=wrong)


def test_amounts_are_readable():
    texts = ["0.30000000000000004", "41.804", "1234567.0", "0.000012345678", "0", "0E-18", "9.99999", "5E+1"]
    shown = ["0.30", "41.80", "1,234,567", "0.00001235", "0", "0", "10", "50"]
    assert [money.readable(Decimal(text)) for text in texts] == shown
