"""Economy by command, over HTTP, in schedules and in the metrics."""

import json
from contextlib import closing, nullcontext
from datetime import UTC, datetime, timedelta

import pytest
from typer.testing import CliRunner

from fanout_core import Fanout
from fanout_core.api.submission import scheduling
from fanout_core.cli import cli, options
from fanout_core.supervisor.inline import inline_worker
from fanout_core.telemetry.cluster import ClusterCollector
from tests.economy.app import QUICK
from tests.economy.conftest import calls_out, prompts
from tests.support.vendor import PRICE, refusal
from tests.support.waiting import wait_until
from tests.watching.support import serving


@pytest.fixture
def work(app, ask):
    job = app.job("work", **QUICK)(lambda item, ctx: ask(item.data))
    job.items(lambda params: range(4))
    return job


@pytest.fixture
def command(app, monkeypatch):
    monkeypatch.setattr(options, "open_app", lambda spec: nullcontext(app))
    return lambda *arguments: CliRunner().invoke(cli, arguments)


def test_commands(app, work, command):
    def economy(result):
        return app.task(result.stdout.strip()).status().economy

    plain = command("submit", "work")
    task_id = plain.stdout.strip()
    assert (economy(plain), economy(command("submit", "work", "--economy"))) == (False, True)
    assert command("resume", task_id, "--economy", "--full-price-after", "90").exit_code == 0
    assert "economy    on, for 90 s" in command("status", task_id).stdout
    assert (command("resume", task_id).exit_code, economy(plain)) == (0, 90)
    assert (command("resume", task_id, "--no-economy").exit_code, economy(plain)) == (0, False)
    assert economy(command("rerun", work.submit([1]).id, "--economy")) is True
    assert command("submit", "work", "--full-price-after", "90").exit_code == 2


def test_http(app, work):
    with serving(app) as api:
        task = api.post("/tasks", json={"job": "work", "items": [{"data": 1}], "economy": 60}).json()
        path = f"/tasks/{task['id']}"
        file = api.post("/tasks/upload", data={"job": "work", "economy": "true"}, files={"file": ("a.txt", b"1")})
        assert (task["economy"], file.json()["economy"], api.get(f"{path}/options").json()["economy"]) == (60, True, 60)
        reruns = [api.post(f"{path}/rerun", json=body).json()["economy"] for body in ({}, {"economy": False})]
        resumes = [api.post(f"{path}/resume", json=body).json()["economy"] for body in ({}, {"economy": False})]
        assert reruns == resumes == [60, False]
        refused = api.post("/tasks", json={"job": "work", "economy": "yes"})
        assert (refused.status_code, refused.json()["field"]) == (422, "economy")


def test_a_server_without_the_code_knows_which_providers_can_do_it(app, url, work):
    app.job("together", batch=2)(lambda items, ctx: items)
    app.provider("plain")
    with inline_worker(app):
        work.submit([]).wait(60)
    with closing(Fanout(url)) as bare, serving(bare) as api:
        assert {job["name"]: job["economy"] for job in api.get("/jobs").json()} == {"work": ["llm"], "together": []}


@pytest.mark.parametrize("door", ["command", "http"])
def test_reorder(app, shop, work, command, door):
    shop.before = lambda method, path: refusal(404) if path.endswith("/batch_2") else None
    with inline_worker(app), serving(app) as api:
        task = work.submit(economy=True)
        task.wait(60, stop_on_pause=True)
        if door == "command":
            command("resume", task.id, "--reorder")
        else:
            api.post(f"/tasks/{task.id}/resume", json={"reorder": True})
        assert (task.wait(60).succeeded, shop.sizes) == (4, [4, 4])


def test_a_schedule(app, work):
    app.schedule("nightly", work, cron="* * * * *", economy=True)
    for minutes in (0, 1):
        scheduling.run_due(app.backend, app.declared_schedules, datetime.now(UTC) + timedelta(minutes=minutes))
    assert [task.status().economy for task in app.tasks()] == [True]


def test_both_prices_and_what_is_out_are_shown(app, shop, work, command):
    shop.held = lambda batch: True
    with inline_worker(app), serving(app) as api, closing(ClusterCollector(app.backend.db)) as metrics:
        task = work.submit(sample=1)
        task.wait(60, stop_on_pause=True)
        assert "with it, projected 4,800 tokens, 0.0085 usd" in command("status", task.id).stdout
        task.resume(economy=True)
        wait_until(lambda: calls_out(task) == 3)
        assert task.status().projected["usd"] == 5 * PRICE / 2
        assert "3 calls out since" in command("status", task.id).stdout
        [batch] = api.get(f"/tasks/{task.id}").json()["waiting"]["batches"]
        assert (batch["id"], batch["calls"]) == (shop.batches[0].id, 3)
        assert json.loads(command("status", task.id, "--json").stdout)["waiting"]["batches"] == [batch]
        out = {each.name: each.samples[0].value for each in metrics.collect() if "economy" in each.name}
        assert 0 < out.pop("fanout_economy_oldest_seconds") < 600
        assert out == {"fanout_economy_batches": 1, "fanout_economy_calls": 3}
        shop.held = lambda batch: False
        task.wait(60)
        counted = {name: values[0] for name, _, values in app.broker.session.host.tally.take()}
        assert counted["fanout_provider_calls_total"] == 4
        assert counted["fanout_provider_usd_total"] == pytest.approx(float(5 * PRICE / 2))


@pytest.mark.slow
def test_fanout_run_is_stopped_and_run_again_to_collect(fleet, shop, tmp_path):
    fleet.environment |= {"FANOUT_APP": "tests.economy.app:app", "BATCH_VENDOR": shop.url, "BATCH_PROTOCOL": "openai"}
    (items := tmp_path / "items.txt").write_text("a\nb\n")
    arguments = ("run", "work", "--items", items, "--economy", "--processes", 1)
    shop.held = lambda batch: True
    first = fleet.start(*arguments)
    wait_until(lambda: shop.batches, timeout=90, message=fleet.output)
    assert first.terminate() != 0
    shop.held = lambda batch: False
    second = fleet.run(*arguments)
    assert [json.loads(line)["result"] for line in second.stdout.splitlines()] == prompts(shop) == ["a", "b"]
    assert (second.returncode, shop.sizes, shop.leftovers) == (0, [2], [])
