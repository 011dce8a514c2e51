from contextlib import closing

import pytest

from fanout_core import Fanout, Item, PermanentError


@pytest.fixture
def echo(app):
    """A job whose result is its item's data. The data "bad" fails."""

    @app.job("echo")
    def echo(item, ctx):
        if item.data == "bad":
            raise PermanentError("no good")
        return item.data

    return echo


@pytest.fixture
def guarded(url, monkeypatch):
    """An app whose server wants a token: all "w" to write, or all "r" to read."""
    monkeypatch.setenv("FANOUT_API_TOKEN", "w" * 32)
    monkeypatch.setenv("FANOUT_READ_TOKEN", "r" * 32)
    with closing(Fanout(url)) as app:
        yield app


@pytest.fixture
def answered(echo):
    """Run a task that has these results, by key."""
    return lambda results, **options: echo.run([Item(*each) for each in results.items()], progress=False, **options)
