"""A researcher's day under `fanout dev`, from a folder of papers to a checked spreadsheet, and who may do what."""

import json
import re
from contextlib import closing
from datetime import UTC, datetime, timedelta

import openpyxl
import pytest
from playwright.sync_api import expect

from fanout_core import Fanout, Item
from fanout_core.api.submission import scheduling
from fanout_core.supervisor.inline import inline_worker
from fanout_workers.samples import make_pdf
from tests.page.site import TOKEN
from tests.support.llm import MockLLM, completion
from tests.watching.support import serving

MARKUP = "<img src=x onerror=alert(1)>"
FILLER = "Nothing of note is said here.\n" * 40


def invent_a_quotation(body):
    if "makes things up" in body["messages"][-1]["content"]:
        names = body["response_format"]["json_schema"]["schema"]["properties"]
        answers = {name: {"quote": None, "value": None} for name in names}
        return completion(json.dumps(answers | {"size": {"quote": MARKUP, "value": 7}}))
    return None


def start_dev(site, llm):
    prices = {"FANOUT_LLM_INPUT_PRICE": "100", "FANOUT_LLM_OUTPUT_PRICE": "100", "FANOUT_LLM_MAX_CHARACTERS": "1000"}
    site.fleet.environment |= llm.environment | prices
    site.fleet.environment |= {"FANOUT_APP": "fanout_workers:app"}
    dev = site.fleet.start("dev", "--port", 0, "--processes", 1)
    site.url = dev.wait_for_log("server_ready")[0]["url"]


@pytest.mark.slow
def test_from_a_folder_of_papers_to_a_checked_spreadsheet(site, tmp_path):
    page, main, dialog, rows = (
        site.page,
        site.page.get_by_role("main"),
        site.page.get_by_role("dialog"),
        site.rows("Items"),
    )
    papers = tmp_path / "papers"
    (papers / "old").mkdir(parents=True)
    (papers / "a.pdf").write_bytes(make_pdf(["A title page", "size: 120"]))
    (papers / "b.txt").write_text("size: 30\ndesign: trial")
    (papers / "c.txt").write_text("The model makes things up.")
    (papers / "old" / "long.txt").write_text(f"size: 80\n{FILLER}size: 90")
    for name in ("notes.xlsx", ".DS_Store"):
        (papers / name).write_text("no document")
    site.tolerated = ["net::ERR_FAILED", "status of 422"]

    with MockLLM() as llm:
        llm.rule = invent_a_quotation
        start_dev(site, llm)
        site.visit("submit")
        site.control("Choose files").set_input_files(papers / "notes.xlsx")
        site.submit()
        expect(main).to_contain_text("None of these files can be read")
        site.button("Remove all").click()
        site.drop(page.get_by_role("group", name="Documents"), papers)
        expect(main).to_contain_text(re.compile("4 documents.*1 file of another kind will not be read: papers/notes"))
        site.control("Name, row 1").fill("size")
        site.control("Type, row 1").select_option("choice")
        site.control("Quotations").check()
        site.control("Sample").fill("2")

        sent = []

        def lose_one(route):
            """It stays in place, since the browser may not report a request that begins as a route ends."""
            sent.append(number := route.request.url.rpartition("/")[2])
            route.abort() if (number, sent.count(number)) == ("2", 1) else route.continue_()

        page.route("**/uploads/*/files/*", lose_one)
        site.submit()
        expect(main).to_contain_text("The upload stopped at papers/b.txt")
        page.reload()
        site.control("Choose a folder").set_input_files(papers)
        site.submit()
        expect(site.fault("Choices, row 1")).to_have_text("Give the answers to choose from")
        expect(main).to_contain_text("4 of 4 documents")
        assert sorted(sent) == ["1", "2", "2", "3", "5"]
        site.control("Type, row 1").select_option("number")
        site.submit()

        expect(main).to_contain_text("The job cannot read 1 file of another kind: papers/notes.xlsx")
        expect(site.state).to_have_text("paused")
        site.follow("Read the results so far")
        expect(rows).to_have_count(2)
        site.button("Resume").click()
        expect(dialog).to_contain_text(re.compile(r"In all, expect .* usd"))
        site.control("Budget").fill("usd=50")
        site.button("Resume the task").click()
        expect(site.state).to_have_text("completed")
        expect(rows.first).to_contain_text("120“size: 120” page 2")
        site.control("Item state").select_option("answers to check")
        expect(rows).to_contain_text([f"7 unverified“{MARKUP}” not in the document", "80 parts disagree"])
        site.follow("papers/old/long.txt")
        expect(site.rows("Answers")).to_have_text([re.compile("^size80.*“size: 80”90 “size: 90”")])
        expect(dialog.get_by_role("link", name="Subtask")).to_be_visible()
        page.keyboard.press("Escape")

        site.follow("Rerun")
        site.button("Add a row").click()
        page.keyboard.type("design")
        site.control("Sample").fill("")
        site.submit()
        expect(site.figure("Succeeded")).to_have_text("4")
        expect(rows.nth(1)).to_contain_text("trial“design: trial”")

        (tmp_path / "late.txt").write_text("size: 5")
        site.button("Add items").click()
        site.control("Choose files").set_input_files(tmp_path / "late.txt")
        site.button("Add the items").click()
        expect(rows.last).to_contain_text("5“size: 5”")

        llm.rule, asked = lambda body: None, len(llm.requests)
        for name in ("papers/c.txt", "late.txt"):
            site.control(f"Select {name}").check()
        site.button("Redo 2 selected").click()
        site.control("ask").check()
        site.button("Redo").click()
        expect(rows.nth(2)).to_contain_text("not foundchanged from 7not found")
        expect(site.state).to_have_text("completed")
        assert len(llm.requests) == asked + 2

    site.button("Download").click()
    header, *cells = openpyxl.load_workbook(site.download("Excel")).active.values
    assert [row[header.index("size")] for row in cells] == [120, 30, None, 80, 5, None]
    assert cells[-1][:2] == ("papers/notes.xlsx", "it is not a kind of file that can be read")


@pytest.mark.slow
def test_a_reader_is_offered_no_change_and_two_fanouts_share_a_host(site, url, monkeypatch):
    page = site.page

    def sign_in(token):
        site.control("API token").fill(token)
        page.keyboard.press("Enter")
        expect(site.button("Sign out")).to_be_visible()

    monkeypatch.setenv("FANOUT_API_TOKEN", "the-other-server's-token")
    with closing(Fanout(url)) as other, serving(other) as elsewhere:
        monkeypatch.setenv("FANOUT_API_TOKEN", "the-token-that-may-write")
        monkeypatch.setenv("FANOUT_READ_TOKEN", TOKEN)
        with closing(Fanout(url)) as app:
            job = app.job("report")(lambda item, ctx: None)
            app.schedule("yearly", job, cron="0 7 1 1 *", timezone="Europe/Berlin", items=[1])
            task = job.submit([Item("one")])
            for days in (366, 0):
                scheduling.run_due(app.backend, app.declared_schedules, datetime.now(UTC) - timedelta(days))
            site.other_urls = [str(elsewhere.base_url).rstrip("/")]
            with site.serving(app), inline_worker(app):
                site.visit(f"tasks/{task.id}")
                sign_in(TOKEN)
                page.goto(site.other_urls[0])
                sign_in("the-other-server's-token")

                site.visit(f"tasks/{task.id}")
                expect(site.rows("Items")).to_contain_text(["succeeded"])
                expect(page.get_by_role("button")).to_have_text(["Sign out", "Compare", "Download"])
                expect(page.get_by_role("link", name=re.compile("Submit|Rerun"))).to_have_count(0)
                site.follow("Capacity")
                expect(site.rows("Queues")).not_to_have_count(0)
                expect(page.get_by_role("button")).to_have_text(["Sign out"])
                site.visit("submit")
                expect(page.get_by_role("main")).to_contain_text("This token may only read")
                site.follow("Schedules")
                expect(site.rows("Schedules")).to_have_text(
                    [re.compile(r"^yearly.*Jan 1, \d+, 06:00:00.*Task #2 completed")]
                )
                page.set_viewport_size({"width": 320, "height": 640})
                assert site.overflow() == 0

                site.button("Sign out").click()
                site.control("API token").wait_for()
                page.goto(site.other_urls[0])
                expect(site.rows("Tasks")).to_have_count(2)
                assert site.overflow() == 0
