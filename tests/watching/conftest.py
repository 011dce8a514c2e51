import pytest

from tests.support.app import follow_script
from tests.watching.support import serving


@pytest.fixture
def job(app):
    """A job whose items are the scripts of tests/support/app.py, and whose `log` lists lines to log first."""

    @app.job("scripted", queue="work", backoff=0.01)
    def scripted(item, ctx):
        """Does what each item says."""
        for line in item.data.get("log", []) if isinstance(item.data, dict) else []:
            ctx.log(line, copy=line[:20])
        return follow_script(item, ctx)

    return scripted


@pytest.fixture
def api(app, job):
    """A client of a server with no token."""
    with serving(app) as client:
        yield client
