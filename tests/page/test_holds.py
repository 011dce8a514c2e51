"""Held limits, groups and the filters of the list of tasks, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from fanout_core.api import operating
from fanout_core.model.states import Outcome
from tests.support.by_hand import HandWorker

MARKUP = "<img src=x> & co"


@pytest.mark.slow
def test_holds_are_shown_and_reopened_and_tasks_are_filtered(site, app):
    page = site.page
    app.queue("wide", concurrency=None, per_process=500, per_group=20)
    app.limit("llm")
    app.limit("their_key", concurrency=8, per_group=True)
    job = app.job("ask", queue="wide")(lambda item, ctx: None)
    worker = HandWorker(app)
    operating.set_limit(app, "llm", concurrency=7)
    job.submit([0], key="march")
    [run] = worker.settle_and_claim(free_threads=1)
    worker.settle_and_claim([run._replace(outcome=Outcome.FAILED, payload="no")])
    for key, group in [("llm", None), (f"their_key/{MARKUP}", MARKUP), ("their_key/acme", "acme")]:
        job.submit(range(5), group=group)
        worker.meet_outage(key, worker.settle_and_claim(free_threads=5), error=f"HTTP 503 {MARKUP}")
    site.fleet.query("UPDATE fanout.limit_state SET found_rate = 9.5, version = version + 1 WHERE limit_key = 'llm'")
    site.serve()

    site.visit("tasks")
    tasks = site.rows("Tasks")
    site.control("Failures").select_option("With failures")
    expect(tasks).to_have_text([re.compile("ask #1.*all failed.*1 failed")])
    site.control("Failures").select_option("No failures")
    site.control("Filter by group").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(tasks).to_have_text([re.compile(f"ask #3.*group {MARKUP}.*held by an outage")])
    site.visit("tasks?key=march")
    expect(tasks).to_have_text([re.compile("ask #1")])
    expect(site.control("Filter by group")).to_have_value("")

    site.visit("tasks/2")
    expect(site.region("Progress")).to_contain_text("5 items waiting on the limit llm, which is held by an outage")
    page.get_by_role("link", name="See capacity").click()
    expect(site.rows("Queues").filter(has_text="wide")).to_contain_text("500 in each processAt most 20 for each group")
    expect(site.rows("Workers")).to_contain_text(["15 of 508"])
    shared, own = site.rows("Limits").first, site.rows("Limits").last
    expect(shared).to_contain_text(re.compile(f"next probe in .*slowed to 9.5/second.*HTTP 503 {MARKUP}"))
    expect(own).to_contain_text("2 groups in trouble, 2 held")

    site.button(f"Reopen limit their_key for {MARKUP}").click()
    site.button("Reopen").click()
    expect(site.rows("Groups of their_key in trouble")).to_have_text([re.compile("^acme")])
    site.button("Reopen limit llm").click()
    site.button("Reopen").click()
    expect(shared).to_contain_text(re.compile("0 of 7Set by an operator.*No trouble seen"))
