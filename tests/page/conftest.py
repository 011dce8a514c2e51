from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

import fanout_workers
from fanout_core.testing.throwaway import redirected
from tests.page.site import PATIENCE_MS, Site
from tests.support.programs import require_program
from tests.support.proxy import Proxy

# Without these, Chromium calls its maker's servers at every start.
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


# Playwright keeps an event loop running in this thread, which would break any later test that starts its own.
@pytest.fixture(scope="module")
def browser():
    chromium = require_program("chromium", "apt-get install chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def site(browser, fleet):
    """A browser tab and a fleet. Every test also checks for console errors and requests to other origins."""
    with browser.new_context(locale="en-US", timezone_id="UTC") as context:
        site = Site(context, fleet)
        yield site
        assert site.complaints() == []


@pytest.fixture
def bundled(url, tmp_path, monkeypatch):
    """The bundled app on the test's database, with a folder for uploads."""
    monkeypatch.setenv("FANOUT_UPLOADS", str(tmp_path / "uploads"))
    with redirected(fanout_workers.app, url):
        yield fanout_workers.app


@pytest.fixture
def proxy(url):
    """A relay to the database. It cannot start its event loop in the thread that runs Playwright's."""
    relay = Proxy(url)
    with ThreadPoolExecutor(1) as other:
        yield other.submit(relay.__enter__).result()
        other.submit(relay.__exit__).result()
