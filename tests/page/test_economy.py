"""Economy in the page's forms, and what is out, in Chromium."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from fanout_core.supervisor.inline import inline_worker
from tests.economy.app import QUICK, Asker
from tests.support.batch_vendor import BatchVendor
from tests.support.vendor import refusal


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


@pytest.mark.slow
def test_economy_is_offered_only_where_a_provider_can_do_it(site, app):
    with closing(BatchVendor()) as shop:
        ask = Asker(app, shop.url, "openai", url=None)
        job = app.job("work", **QUICK)(lambda item, ctx: ask(item.data))
        app.job("together", batch=2)(lambda items, ctx: items)
        site.serve()
        with inline_worker(app, 4):
            task = job.submit(range(4), sample=1)
            task.wait(60, stop_on_pause=True)

        def offered(name):
            site.visit("tasks")
            site.visit(f"submit?job={name}")
            expect(site.control("Job")).to_have_value(name)
            return site.page.locator("input[name=economy]").is_visible()

        assert not offered("work")
        app.provider("other", url=shop.url, api_key="dummy")
        with inline_worker(app):
            job.submit([]).wait(60)
        assert (offered("work"), offered("together")) == (True, False)
        site.visit(f"tasks/{task.id}")
        site.button("Resume").click()
        expect(site.page.get_by_role("dialog")).to_contain_text("Economy needs the provider llm to have a url")
        expect(site.page.locator("input[name=economy]")).to_be_hidden()


@pytest.mark.slow
def test_a_lost_batch_can_be_given_up(site, app):
    with closing(BatchVendor()) as shop:
        shop.before = lambda method, path: refusal(404) if path.endswith("/batch_2") else None
        ask = Asker(app, shop.url, "openai")
        job = app.job("work", **QUICK)(lambda item, ctx: ask(item.data))
        site.serve()
        with inline_worker(app, 4):
            task = job.submit([1], economy=True)
            task.wait(60, stop_on_pause=True)
            site.visit(f"tasks/{task.id}")
            site.button("Resume").click()
            site.control("Reorder lost batches").check()
            site.button("Resume the task").click()
            assert (task.wait(60).succeeded, shop.sizes) == (1, [1, 1])
