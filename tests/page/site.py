"""A real server, and a browser tab on its page."""

import re
from contextlib import contextmanager

from tests.watching.support import serving

TOKEN = "a-token-for-the-page"
PATIENCE_MS = 30_000


class Site:
    """`tolerated` holds what a test expects Chromium to report about failed requests, such as "status of 422"."""

    def __init__(self, context, fleet):
        self.context = context
        self.fleet = fleet
        self.tolerated = []
        self.requests = []
        self.other_urls = []
        self._errors = []
        fleet.environment["FANOUT_APP"] = "tests.page.app:app"
        context.set_default_timeout(PATIENCE_MS)
        context.on("request", lambda request: self.requests.append(request.url))
        context.on("console", lambda line: line.type == "error" and self._errors.append(line.text))
        context.on("weberror", lambda thrown: self._errors.append(f"uncaught: {thrown.error}"))
        self.page = context.new_page()

    def serve(self, port=0, **environment):
        self.server = self.fleet.start("serve", "--port", port, **environment)
        self.url = self.server.wait_for_log("server_ready")[0]["url"]

    def serve_with_worker(self, lease=None, **environment):
        worker = self.fleet.worker(ready=False, FANOUT_LEASE=lease)
        self.serve(**environment)
        worker.wait_for_log("worker_ready")

    @contextmanager
    def serving(self, app):
        """A server on a thread of this process, which is far cheaper than one of its own."""
        with serving(app) as api:
            self.url = str(api.base_url).rstrip("/")
            try:
                yield api
            finally:
                self.page.close()

    def visit(self, place):
        self.page.goto(f"{self.url}/#/{place}")

    def region(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def rows(self, table):
        return self.page.get_by_role("table", name=table, exact=True).locator("tbody tr")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def control(self, label):
        return self.page.get_by_label(label, exact=True)

    def fault(self, label):
        """The error beside a field."""
        return self.control(label).locator("+ .fault")

    def figure(self, name):
        return self.region("Progress").locator(f"dt:text-is('{name}') + dd")

    @property
    def state(self):
        return self.page.get_by_role("status", name="State")

    @property
    def task(self):
        """The task that is on screen, once one is."""
        self.state.wait_for()
        return self.fleet.client.task(re.search(r"#/tasks/(\d+)", self.page.url)[1])

    def follow(self, name):
        self.page.get_by_role("link", name=name, exact=True).click()

    def submit(self):
        self.button("Submit task").click()

    def paste(self, label, text):
        self.control(label).evaluate(
            """(control, text) => {
                const clipboardData = new DataTransfer();
                clipboardData.setData("text", text);
                control.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true, cancelable: true }));
            }""",
            text,
        )

    def drop(self, target, *paths):
        target.scroll_into_view_if_needed()
        box, browser = target.bounding_box(), self.context.new_cdp_session(self.page)
        data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            event = {"type": kind, "x": box["x"] + 10, "y": box["y"] + 10, "data": data}
            browser.send("Input.dispatchDragEvent", event)

    def overflow(self):
        """How many pixels of the page or of a dialog lie beyond the right edge."""
        return self.page.evaluate(
            "Math.max(...[...document.querySelectorAll('html, dialog')].map((e) => e.scrollWidth - e.clientWidth))"
        )

    def download(self, label):
        with self.page.expect_download() as started:
            self.page.get_by_role("link", name=label, exact=True).click()
        path = self.fleet.folder / started.value.suggested_filename
        started.value.save_as(path)
        return path

    def complaints(self):
        unexpected = [error for error in self._errors if not any(part in error for part in self.tolerated)]
        own = tuple(f"{url}/" for url in (self.url, *self.other_urls))
        return unexpected + [url for url in self.requests if not url.startswith(own) or TOKEN in url]
