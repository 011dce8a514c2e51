"""What an app accepts as a declaration, and what a user's type checker sees."""

import subprocess
import sys

import pytest

from fanout_core import Fanout, InvalidInput
from fanout_core.model.parsing import Rate
from fanout_core.model.settings import load_settings
from tests.support.fleet import ROOT


def handler(item, ctx):
    return None


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda app: app.queue("Extract"), r"queue name 'Extract' must match \[a-z\]"),
        (lambda app: app.queue("a\n"), "must match"),
        (lambda app: app.queue("a" * 64), "at most 63 characters"),
        (lambda app: app.queue("q", concurrency=0), "concurrency must be a whole number from 1"),
        (lambda app: [app.queue("q", 1), app.queue("q", 2)], "declared twice, with different values"),
        (lambda app: app.limit("1st"), "limit name '1st'"),
        (lambda app: app.limit("llm", rate="600"), "not like '600/minute'"),
        (lambda app: app.limit("llm", rate="0/s"), "not like '600/minute'"),
        (lambda app: app.job("my-job"), "job name 'my-job'"),
        (lambda app: app.job(handler), "a job needs a name"),
        (lambda app: app.job("j", retries=-1), "retries must be a whole number"),
        (lambda app: app.job("j", timeout=0), "timeout must be more than 0"),
        (lambda app: app.job("j", backoff=float("nan")), "backoff must be a number of seconds"),
        (lambda app: app.job("j", permanent=("ValueError",)), "must hold exception types"),
        (lambda app: app.job("j")(lambda item: None), r"must take the arguments \(item, ctx\)"),
        (lambda app: app.job("j")(handler).items(lambda: [1]), r"must take the arguments \(params\)"),
        (lambda app: [app.job("j")(handler), app.job("j")(handler)], "the job 'j' is declared twice"),
    ],
)
def test_a_bad_declaration_is_refused_where_it_stands(declare, message):
    with pytest.raises(InvalidInput, match=message):
        declare(Fanout())


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("600/minute", "600/minute"),
        (" 50 / S ", "50/second"),
        ("90_000 per min", "90000/minute"),
        ("100/10s", "100/10s"),
        ("0.5/second", "0.5/second"),
    ],
)
def test_rates_are_read_as_people_write_them(text, shown):
    assert str(Rate.parse(text)) == shown
    assert Rate.parse(shown) == Rate.parse(text)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("FANOUT_LEASE", "soon", "FANOUT_LEASE: Input should be a valid number"),
        ("FANOUT_CAPS", "extract=3", "must be JSON objects"),
        ("FANOUT_LIMITS", '{"llm": {"rate": "fast"}}', "FANOUT_LIMITS.llm.rate: .* not like '600/minute'"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(InvalidInput, match=message):
        load_settings()


def test_declaring_reads_no_setting_and_no_database(monkeypatch):
    monkeypatch.setenv("FANOUT_LEASE", "soon")
    app = Fanout("not a URL")
    app.queue("q")
    assert app.job("j", queue="q")(handler).name == "j"


TYPED = """
from collections.abc import Iterator
from typing import Any
from fanout_core import Context, Fanout, Item, Task

app = Fanout()

@app.job("papers")
def papers(item: Item, ctx: Context) -> dict[str, int]:
    with ctx.limit("llm"):
        reveal_type(ctx.step("parse", lambda: "text"))
    return {item.key.upper(): item.data["pages"]}

@papers.items
def listing(params: dict[str, Any]) -> Iterator[Item]:
    yield Item(key="a", data=params)

@papers.on_finish
def summarise(task: Task) -> int:
    return sum(record.attempts for record in task.items("succeeded"))

reveal_type(papers.submit([1, 2]).wait().succeeded)
papers.submit(priority="high")
"""


@pytest.mark.slow
def test_a_type_checker_sees_real_types(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    # With the options of `make lint`, mypy can use the cache that it left.
    command = [sys.executable, "-m", "mypy", tmp_path / "typed.py"]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    said = [line.split(": ", 1)[1].replace("builtins.", "") for line in lines if f"{tmp_path.name}/typed.py:" in line]
    assert said[:2] == ['note: Revealed type is "str"', 'note: Revealed type is "int"']
    assert len(said) == 3
    assert said[2].startswith('error: Argument "priority" to "submit" of "Job" has incompatible type "str"')
