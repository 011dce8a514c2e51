from collections import Counter

import pytest

from fanout_core import PermanentError
from tests.sharing.conftest import gate, start  # noqa: F401


@pytest.fixture
def runs():
    return Counter()


@pytest.fixture
def job(app, runs, gate):  # noqa: F811
    """Items whose data starts with "bad" fail, and "slow" waits at the gate."""

    @app.job("work", backoff=0.01)
    def work(item, ctx):
        runs[item.key] += 1
        if item.data == "slow":
            gate.wait()
        if str(item.data).startswith("bad"):
            raise PermanentError("no good")
        return [item.data, runs[item.key], ctx.params.get("prompt")]

    return work
