"""A sample, a projection and a budget, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from fanout_core.supervisor.inline import inline_worker


@pytest.mark.slow
def test_try_a_sample_then_set_a_budget_and_raise_it(site, app):
    job = app.job("priced", retries=0)(lambda item, ctx: ctx.spend(usd=0.1 + 0.2, tokens=1000))
    job.items(lambda params: range(40))
    job.on_item(lambda record, connection: 1 / record.data)
    site.serve()
    with inline_worker(app, 4):
        site.visit("submit?job=priced")
        site.control("Sample").fill("4")
        site.control("Budget").fill("usd")
        site.button("Submit task").click()
        expect(site.fault("Budget")).to_contain_text("like usd=50")
        site.control("Budget").fill("usd = 6.1, tokens=90000")
        site.button("Submit task").click()

        usd = site.rows("Spending").filter(has_text="usd")
        expect(site.region("Progress")).to_contain_text("its sample of 4 has ended")
        expect(usd).to_have_text("usd1.20 of 6.10" + "12, over the budget")
        site.button("Resume").click()
        site.control("Budget").fill("usd=9.1")
        site.button("Resume the task").click()
        expect(site.region("Progress")).to_contain_text("it has spent 9 of its budget of 9.1 usd")
        expect(site.page.get_by_role("meter", name="Budget of usd")).to_have_attribute("aria-valuemax", "9.1")
        site.button("Resume").click()
        site.control("Budget").fill("")
        site.button("Resume the task").click()
        expect(site.region("Progress")).to_contain_text("The job's on_item failed for 1 item")

    expect(site.rows("Items").first).to_contain_text(re.compile("on_item: ZeroDivisionError.*1,000 tokens, 0.30 usd"))
    site.rows("Items").first.get_by_role("link").click()
    expect(site.page.get_by_role("dialog")).to_contain_text(
        re.compile("Spent 1,000 tokens, 0.30 usd.*Error of on_item")
    )


@pytest.mark.slow
def test_resume_asks_for_a_budget_when_the_sample_showed_no_cost(site, app):
    job = app.job("free")(lambda item, ctx: None)
    site.serve()
    with inline_worker(app, 4):
        task = job.submit(range(40), sample=2)
        task.wait(60, stop_on_pause=True)
        site.visit(f"tasks/{task.id}")
        site.button("Resume").click()
        expect(site.page.get_by_role("dialog")).to_contain_text("What the rest will cost is unknown.")
        site.control("Budget").fill("eur=1")
        site.button("Resume the task").click()
        expect(site.region("Progress")).to_contain_text("its budget names eur, but its items have spent nothing")
        expect(site.region("Progress")).to_contain_text("The budget names eur, which no item has spent.")
