"""Deleting a task deletes all that it stored."""

from contextlib import closing

import pytest

from fanout_core import Fanout
from fanout_core.supervisor.inline import inline_worker
from fanout_core.upkeep import sweep
from tests.support.postgres import query, tables_with
from tests.support.waiting import wait_until


@pytest.mark.parametrize("by", ["delete", "retention"])
def test_a_deleted_tasks_text_is_in_no_table(app, url, by):
    app.limit("llm")
    app.job("part")(lambda item, ctx: len(ctx.step("parse", lambda: item.data, key=item.data, cache=3600)))

    @app.job("whole", backoff=600)
    def whole(item, ctx):
        ctx.step("parse", lambda: item.data, key=item.data, cache=3600)
        if item.data.endswith("0"):
            return ctx.map("parts", "part", [item.data]).status().succeeded
        with ctx.limit("llm"):
            raise ConnectionError(f"cannot send {item.data}")

    with inline_worker(app):
        task = whole.submit(f"confidential {number}" for number in range(6))
        wait_until(
            lambda: task.status().succeeded and query(url, "SELECT 1 FROM fanout.limit_state WHERE outage_error > ''")
        )
        task.cancel()
        task.wait(60)
        assert {"cache", "limit_state", "item"} <= tables_with(url, "confidential")
        if by == "retention":
            sweep(app.backend.db, keep_days=0)
        kept = app.submit("part", ["public"])
        kept.wait(60)
        if by == "delete":
            task.delete()
    assert tables_with(url, "confidential") == set()
    assert tables_with(url, "public") == {"cache", "item"}


def test_an_embedded_database_drops_what_has_expired(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(Fanout()) as app:
        job = app.job("parse")(lambda item, ctx: ctx.step("text", lambda: item.data, key=item.data, cache=3600))
        job.run(["old", "new"], progress=False)
        app.backend.db.write("UPDATE fanout.cache SET expires_at = now() WHERE value::text = '\"old\"' RETURNING 1")
        job.run([], progress=False)
        assert app.backend.db.rows("SELECT value FROM fanout.cache") == [("new",)]
