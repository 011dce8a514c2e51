"""Finding things in a task, steering it and coming back, in Chromium."""

import re
import threading

import pytest
from playwright.sync_api import expect

from fanout_core import Item, PermanentError
from fanout_core.model.states import Outcome
from fanout_core.supervisor.inline import inline_worker
from tests.support.by_hand import HandWorker

LONG_TEXT = "A line of a long paper, with “quotes”.\n" * 4000 + "The end."


@pytest.mark.slow
def test_search_errors_long_results_and_the_way_back(site, app):
    page, dialog, gate = site.page, site.page.get_by_role("dialog"), threading.Event()
    keys = site.rows("Items").get_by_role("link")

    def check_row(offset):
        raise PermanentError(f"bad row at offset {offset}")

    @app.job("read")
    def read(item, ctx):
        if item.key.startswith("row"):
            check_row(item.data)
        if item.key.startswith("slow"):
            gate.wait(60)
        return {"pages": 3, "text": LONG_TEXT} if item.key == "Müller" else "needle"

    @read.items
    def list_folder(params):
        raise PermanentError("/tmp/Papers is no folder")

    rows = [Item(f"row 42-{n}", n * 17) for n in range(73)]
    with site.serving(app), inline_worker(app):
        unlisted = read.submit()
        task = read.submit([*rows, Item("42"), Item("Müller"), Item("slow"), Item("slower")])
        site.visit(f"tasks/{unlisted.id}")
        expect(site.region("Failed runs of the listing and on_finish")).to_contain_text("in list_folder")

        site.visit(f"tasks/{task.id}")
        expect(site.rows("Failures")).to_have_text([re.compile(r"^73.*bad row at offset \{n\}")])
        site.button("Show items").click()
        expect(keys).to_have_count(25)
        site.follow("row 42-1")
        expect(dialog).to_contain_text("in check_row")
        page.keyboard.press("Escape")
        site.button("Clear filter").click()
        expect(site.region("Items")).to_be_focused()

        site.control("Search items").fill("42 ")
        expect(keys.first).to_have_text("42")
        site.control("Search items").fill("MÜLLER")
        expect(keys).to_have_text(["Müller"])
        site.follow("Müller")
        assert dialog.get_by_label("text", exact=True).text_content() == LONG_TEXT
        site.context.grant_permissions(["clipboard-read"])
        site.button("Copy text").click()
        assert page.evaluate("navigator.clipboard.readText()") == LONG_TEXT
        page.keyboard.press("Escape")

        site.control("Search items").fill("slow")
        expect(keys).to_have_text(["slow", "slower"])
        site.follow("slow")
        expect(dialog).to_contain_text("processing")
        gate.set()
        expect(dialog).to_contain_text(re.compile("succeeded.*needle"))
        page.keyboard.press("Escape")
        expect(site.rows("Items")).to_contain_text(["succeeded"] * 2)

        for _ in range(20):
            read.submit([])
        site.follow("Tasks")
        link = page.get_by_role("link", name=f"read #{task.id}", exact=True)
        link.scroll_into_view_if_needed()
        top = page.evaluate("scrollY")
        link.click()
        for number in range(3):
            site.follow(f"row 42-{number}")
            site.button("Close").click()
        site.button("Next").click()
        page.go_back()
        expect(link).to_be_focused()
        assert page.evaluate("scrollY") == top > 0

        page.set_viewport_size({"width": 320, "height": 640})
        expect(site.rows("Tasks").first.get_by_text(re.compile(r", 20\d\d"))).to_be_visible()
        for place, text in [
            ("tasks", "/tmp/Papers"),
            (f"tasks/{task.id}?item=0", "in check_row"),
            (f"tasks/{task.id}?q=nothing", "No item matches"),
            (f"tasks/{int(task.id) + 1}", "No items were found"),
            ("capacity", "Edit"),
            (f"submit?like={task.id}", "The same 77 items"),
        ]:
            site.visit(place)
            expect(page.locator("body")).to_contain_text(text, use_inner_text=True)
            assert site.overflow() == 0, place


@pytest.mark.slow
def test_steering_happens_once_and_the_figures_tell_what_ran(site, app):
    page, progress, query = site.page, site.region("Progress"), site.fleet.query
    job = app.job("work")(lambda item, ctx: None)
    worker = HandWorker(app)
    task = job.submit(range(100))
    *early, late = worker.settle_and_claim(free_threads=5)
    worker.settle_and_claim([early[0]._replace(outcome=Outcome.FAILED, payload="no"), *early[1:]])

    def let_pass(interval):
        times = ", ".join(
            f"{name} = {name} - '{interval}'::interval" for name in ("started_at", "stopped_at", "closed_at")
        )
        query(f"UPDATE fanout.task SET {times}; UPDATE fanout.event SET at = at - '{interval}'::interval")

    with site.serving(app):
        let_pass("10 minutes")
        site.visit(f"tasks/{task.id}")
        site.button("Pause").hover()
        page.mouse.down()
        page.mouse.up()
        expect(site.button("Resume")).to_be_focused()
        site.button("Resume").hover()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        worker.settle_and_claim([late])
        let_pass("1 hour")
        page.reload()
        expect(site.state).to_have_text("paused")
        expect(site.figure("Working time")).to_have_text(re.compile("^10 min"))
        expect(page.locator(".plot > div").last).to_have_attribute("title", re.compile(": 0/s succeeded, 0/s failed"))

        site.button("Resume").click()
        site.button("Cancel").click()
        site.button("Cancel the task").click()
        expect(progress).to_contain_text("5 of 100 items ran5%")
        assert page.evaluate("document.activeElement.contains(document.querySelector('h1'))")
        assert page.evaluate("document.activeElement.tagName") == "DIV"

        let_pass("7 days")
        site.button("Retry 96 items").dblclick()
        expect(site.control("Items to run again").locator("option")).to_have_text(
            ["Only the 1 failed", "The 1 failed and the 95 cancelled"]
        )
        site.button("Retry").dblclick(delay=50)
        expect(site.figure("To do")).to_have_text("1")
        lines = ["pause: ", "resume: ", "cancel: ", "retry: 1 item"]
        expect(page.get_by_role("log").locator("p").filter(has_not_text="failed")).to_have_text(
            list(map(re.compile, lines))
        )
        site.follow("Tasks")
        expect(site.rows("Tasks")).to_contain_text(["10 min"])

        site.follow("Capacity")
        site.button("Edit queue default").click()
        page.keyboard.type("500\n")
        expect(site.rows("Queues")).to_contain_text(["The workers have room for only 8 items, so that is what binds"])


@pytest.mark.slow
def test_a_parent_item_leads_to_its_subtask_and_back(site, app):
    page, dialog = site.page, site.page.get_by_role("dialog")
    nap = app.job("nap")(lambda item, ctx: ctx.sleep("rest", 3600))
    book = app.job("book")(lambda item, ctx: ctx.map("pages", nap, [Item("page 1")]))
    with site.serving(app), inline_worker(app):
        parent = book.submit([Item("a&b #1")])
        site.visit(f"tasks/{parent.id}")
        site.follow("Open that subtask")
        expect(site.region("Progress")).to_contain_text(re.compile(r"Sleeping until \w+ \d+, 20"))
        subtask = site.task
        site.follow("page 1")
        expect(dialog).to_contain_text("Sleeping until")
        page.keyboard.press("Escape")
        site.follow("a&b #1")
        expect(dialog.get_by_role("link", name=f"Subtask #{subtask.id}")).to_be_visible()
        page.keyboard.press("Escape")
        site.follow("Subtasks")
        expect(site.rows("Tasks")).to_have_text([re.compile(f"nap #{subtask.id}a&b #1")])
