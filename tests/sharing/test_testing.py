"""fanout_core.testing, as users meet it."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fanout_core import Fanout, InvalidInput, Item, RetryLater
from fanout_core.testing import ItemRun, call_handler
from tests.manual.pages import save_files
from tests.support.postgres import query

offline = Fanout()
offline.limit("llm", concurrency=1, rate="100/minute")


@offline.job("plain")
def plain(item, ctx):
    words = ctx.step("split", item.data.split)
    ctx.log("split", words=len(words), path=Path("a"))
    with ctx.limit("llm", cost=len(words)):
        if ctx.attempt < ctx.params.get("succeed_on", 1):
            raise RetryLater(30)
    return item.key, words


@offline.job("awaiting")
async def awaiting(item, ctx):
    words = await ctx.astep("split", item.data.split)
    ctx.log("split", words=len(words), path=Path("a"))
    async with ctx.limit("llm", cost=len(words)):
        if ctx.attempt < ctx.params.get("succeed_on", 1):
            raise RetryLater(30)
    return item.key, words


@pytest.mark.parametrize("job", [plain, awaiting])
class TestOneHandler:
    def test_it_shows_the_result_logs_steps_and_limits(self, job):
        run = call_handler(job, Item("k", "a b"))
        assert (run.result, run.steps) == (["k", ["a", "b"]], {"split": ["a", "b"]})
        assert [(line.message, line.fields) for line in run.logs] == [("split", {"words": 2, "path": "a"})]
        assert [(use.name, use.cost, use.shut_for) for use in run.limits] == [("llm", 2, None)]

    def test_an_error_is_raised_and_a_second_call_has_the_steps(self, job):
        run = ItemRun(job, "a b", params={"succeed_on": 2})
        with pytest.raises(RetryLater):
            run.call()
        assert (run.limits[0].shut_for, run.steps) == (30, {"split": ["a", "b"]})
        run.attempt, run.steps["split"] = 2, ["stored"]
        assert asyncio.run(run.acall()) == ["0", ["stored"]]

    def test_it_refuses_what_a_worker_would(self, job):
        with pytest.raises(InvalidInput, match="a cost of 101 can never fit"):
            call_handler(job, "a " * 101)
        with pytest.raises(InvalidInput, match="data is not JSON"):
            call_handler(job, b"a")


def python(folder, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_plugin_imports_nothing_heavy(tmp_path):
    loaded = python(tmp_path, "-c", "import sys, fanout_core.testing.plugin; print(*sys.modules)").split()
    assert {"dramatiq", "sqlalchemy", "psycopg2", "pydantic", "structlog"}.isdisjoint(loaded)


ISOLATION = """
import os
import pytest
from fanout_core import Fanout

app = Fanout(os.environ["FANOUT_DATABASE_URL"], listen_url=os.environ["FANOUT_DATABASE_URL"])
echo = app.job("echo")(lambda item, ctx: item.data)

@pytest.mark.parametrize("again", range(2))
def test_own_url(fanout_worker, again):
    fanout_worker(app)
    assert echo.submit([1]).wait(60).succeeded == 1
    app.close()
    assert len(list(app.tasks())) == len(list(Fanout().tasks())) == 1

def test_the_variable_is_restored():
    assert os.environ["FANOUT_DATABASE_URL"] == os.environ["REAL_URL"]
"""


@pytest.mark.slow
def test_the_fixture_runs_the_tests_of_the_manual_and_never_touches_the_real_database(tmp_path, empty_url):
    def sessions():
        return query(empty_url, "SELECT sessions FROM pg_stat_database WHERE datname = current_database()")[0][0]

    save_files(tmp_path, "docs/how-to.md", "docs/testing.md")
    (tmp_path / "test_isolation.py").write_text(ISOLATION)
    variables = dict.fromkeys(["FANOUT_DATABASE_URL", "FANOUT_LISTEN_URL", "REAL_URL"], empty_url)
    slow_plugins = ["-pno:schemathesis", "-pno:hypothesispytest"]
    assert "6 passed" in python(tmp_path, "-m", "pytest", "-q", *slow_plugins, **variables)
    assert sessions() <= 1  # The question's own.
    assert query(empty_url, "SELECT to_regnamespace('fanout')") == [(None,)]
    assert not (tmp_path / ".fanout").exists()
