"""An item's calls, in Chromium."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.calls.conftest import ask, asker, vendor  # noqa: F401

MARKUP = "<img src=x onerror=alert(1)> What is the sample size?\nSay it in digits."


@pytest.mark.slow
def test_an_items_calls_are_read_unfolded_downloaded_and_asked_afresh(site, app, vendor, ask):  # noqa: F811
    vendor.instead = lambda asked: "not JSON" if len(vendor.asked) == 1 else None

    @app.job("review", backoff=0)
    def review(item, ctx):
        return [ask(MARKUP), len(ask.text("Any?", "unlisted")), *(ask(f"{n} " + "word " * 50_000) for n in range(27))]

    with ThreadPoolExecutor(1) as other:  # This thread runs Playwright's event loop.
        task = other.submit(review.run, ["a paper"], progress=False).result()
    with site.serving(app):
        site.visit(f"tasks/{task.id}")
        expect(site.rows("Spending").last).to_have_text("calls of unknown price1")
        site.button("Download").click()
        assert len(site.download("Calls through providers").read_text().splitlines()) == 30
        site.button("Close").click()
        site.follow("0")
        calls = site.region("Calls").get_by_role("listitem")
        expect(calls).to_have_count(25)
        expect(site.page.get_by_role("dialog")).to_contain_text("usd, 1 call of unknown price")
        expect(calls.first).to_contain_text(
            re.compile(r"llm · house-model 1,200 tokens, 0.0034 usd, [\d.]+ s discarded")
        )
        expect(calls.first.get_by_role("group", name="Asked (user)")).to_have_text(f"Q:{MARKUP}")
        expect(calls.first.get_by_role("group", name="Answered (assistant)")).to_have_text("not JSON")
        expect(calls.nth(2)).to_contain_text(re.compile("price unknown.*Any?"))
        assert sum("bodies=text" in url for url in site.requests) == 3
        calls.first.get_by_text("Raw JSON").click()
        expect(calls.first.get_by_role("group", name="Response")).to_contain_text('"finish_reason": "stop"')
        site.button("Show more calls").click()
        expect(calls).to_have_count(30)
        calls.last.locator("summary").click()
        expect(calls.last.get_by_role("group", name="Asked (user)")).to_contain_text("Q:26 word")
        site.page.set_viewport_size({"width": 360, "height": 700})
        assert site.overflow() == 0
        assert len([json.loads(line) for line in site.download("Download the calls").read_text().splitlines()]) == 30

        site.button("Redo this item").click()
        site.control("llm").check()
        site.button("Redo").click()
        expect(site.region("Calls").get_by_text("discarded", exact=True)).to_have_count(30)
