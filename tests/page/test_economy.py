"""Economy in the page's forms, and what is out, in Chromium."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from fanout_core.supervisor.inline import inline_worker
from tests.economy.app import QUICK, Asker
from tests.support.batch_vendor import BatchVendor


@pytest.mark.slow
def test_a_sample_shows_both_prices_and_the_rest_waits_for_a_batch(site, app):
    with closing(BatchVendor()) as shop:
        shop.held, ask = lambda batch: True, Asker(app, shop.url, "openai")
        job = app.job("work", **QUICK)(lambda item, ctx: ask(item.data))
        job.items(lambda params: range(4))
        site.serve()
        with inline_worker(app, 4):
            task = job.submit(sample=1)
            task.wait(60, stop_on_pause=True)
            site.visit(f"tasks/{task.id}")
            expect(site.rows("Spending").filter(has_text="usd")).to_contain_text("0.0085")
            site.button("Resume").click()
            expect(site.page.get_by_role("dialog")).to_contain_text("or 0.0085 usd with economy")
            site.control("Economy").check()
            site.button("Resume the task").click()
            expect(site.region("Progress")).to_contain_text("3 calls out since")

            site.visit(f"submit?like={task.id}")
            expect(site.control("Economy")).to_be_checked()
            site.button("Submit task").click()
            expect(site.region("Details")).to_contain_text("EconomyOn")
