"""Editing a task, and seeing why something failed, in the browser."""

import re

import pytest
from playwright.sync_api import expect

from fanout_core import Item, PermanentError
from fanout_core.store.task import editing
from fanout_core.supervisor.inline import inline_worker

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.mark.slow
def test_look_into_an_item_redo_add_retry_rerun_and_delete(site, app):
    page, dialog, parses = site.page, site.page.get_by_role("dialog"), []

    @app.job("work")
    def work(item, ctx):
        ctx.step("parse", lambda: parses.append(item.key) or f"parse {parses.count(item.key)}")
        if item.key == "bad":
            raise PermanentError(MARKUP)

    @work.on_finish
    def summarise(task):
        raise PermanentError("no table")

    task = work.submit([Item("bad"), Item("left")], params={"prompt": "one"}, key="k")
    task.cancel()
    task.redo(["bad"])
    with site.serving(app), inline_worker(app):
        task.wait(60)
        site.visit(f"tasks/{task.id}")
        expect(site.region("Failed runs of the listing and on_finish")).to_contain_text("in summarise")
        page.get_by_role("link", name="bad", exact=True).click()
        expect(dialog.get_by_label("Stored steps", exact=True)).to_contain_text("parse 1")
        expect(dialog.get_by_label(re.compile("^Attempt 1"))).to_contain_text(
            re.compile(f"in work.*{MARKUP[:20]}", re.DOTALL)
        )
        site.button("Redo this item").click()
        site.control("parse").check()
        site.button("Redo").click()
        expect(page.get_by_role("log")).to_contain_text("redo: 1 item will run again, refreshing parse")
        expect(dialog.locator("summary")).to_have_count(2)
        page.keyboard.press("Escape")

        site.button("Retry 2 items").click()
        site.control("Items to run again").select_option(label="Only the 1 failed")
        site.control("parse").check()
        site.button("Retry").click()
        expect(page.get_by_role("log")).to_contain_text("retry: 1 item will run again, refreshing parse")

        site.button("Add items").click()
        site.control("Pasted items").fill('{"id": "bad"}')
        site.control("Key column").select_option("id")
        site.tolerated.append("status of 409")
        site.button("Add the items").click()
        expect(dialog).to_contain_text("1 changedbad")
        site.button("Add the items").click()
        expect(dialog).to_contain_text("Nothing is new")
        site.control("Pasted items").fill('{"id": "bad"}\n{"id": "new"}')
        site.button("Add the items").click()
        expect(site.control("What will run")).to_have_text("1 item will run.")
        site.button("Add the items").click()
        expect(site.rows("Items")).to_contain_text(["failed", "cancelled", "succeeded"])
        assert parses == ["bad", "bad", "bad", "new"]

        site.visit(f"submit?like={task.id}")
        site.control("Pasted").check()
        site.control("Pasted items").fill("other")
        page.get_by_text("More options").click()
        site.control("Task key").fill("k")
        site.button("Submit task").click()
        expect(page.get_by_role("alert")).to_contain_text("which has other items")
        site.visit(f"tasks/{task.id}")

        site.follow("Rerun")
        site.button("Start again").click()
        site.control("Params").fill("prompt=two")
        page.get_by_text("More options").click()
        site.control("Providers and steps to run afresh").fill("parse, ask")
        site.submit()
        expect(site.figure("Succeeded")).to_have_text("2")
        assert site.task.params == {"prompt": "two"}
        assert editing.submitted(app.backend.db, int(site.task.id)).refresh == ["parse", "ask"]

        site.tolerated.append("status of 404")  # A poll may come between the deletion and the next view.
        site.button("Delete").click()
        site.button("Delete the task").click()
        expect(site.rows("Tasks")).to_contain_text([f"work #{task.id}"])
        assert list(app.tasks()) == [task]
