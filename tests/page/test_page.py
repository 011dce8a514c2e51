"""The web page, used in Chromium against a real server and real workers."""

import csv
import json
import re

import openpyxl
import pytest
from playwright.sync_api import expect

from fanout_core import Item
from tests.page.site import TOKEN

MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
BIG_ID = 2**63 - 1


def test_sign_in_submit_watch_retry_and_download(site, fleet):
    page = site.page
    site.serve_with_worker(FANOUT_API_TOKEN=TOKEN)
    site.tolerated = ["status of 401"]
    site.visit("submit?job=chatty")
    site.control("API token").fill("wrong")
    page.keyboard.press("Enter")
    expect(site.fault("API token")).to_have_text("That is not the API token.")
    site.control("API token").fill(TOKEN)
    page.keyboard.press("Enter")

    expect(site.control("Job")).to_have_value("chatty")
    assert page.evaluate("[document.cookie, localStorage.length, sessionStorage.length]") == ["", 0, 0]
    scripts = [
        {"say": ["early"]},
        {"gate": "one"},
        {"gate": "two"},
        {"broken": "no such page"},
        {"broken": "no such page"},
    ]
    site.control("Pasted").check()
    site.control("Pasted items").fill("\n".join(json.dumps({"id": f"k{n}"} | each) for n, each in enumerate(scripts)))
    site.control("Key column").select_option("id")
    site.button("Submit task").click()

    bar = page.get_by_role("progressbar")
    expect(bar).to_have_attribute("aria-valuetext", "3 of 5 items")
    expect(page.get_by_role("log")).to_contain_text("k0 early")
    expect(site.rows("Failures")).to_have_text([re.compile(r"^2.*no such page")])
    fleet.open("one")
    expect(bar).to_have_attribute("aria-valuenow", "80")
    expect(site.figure("Time left")).to_have_text(re.compile(r"\d s"))
    expect(site.region("Rate").get_by_role("img")).to_be_visible()

    page.get_by_role("link", name="Tasks").click()
    expect(site.rows("Tasks")).to_contain_text(["4 of 5 items · 2 failed"])
    page.get_by_role("link", name="chatty #1").focus()
    fleet.open("two")
    expect(site.rows("Tasks")).to_contain_text(["completed"])
    page.keyboard.press("Enter")  # The refresh has kept the focus.

    site.button("Show items").click()
    expect(site.rows("Items")).to_contain_text(["k3", "k4"])
    site.button("Clear filter").click()
    fleet.open("mended")
    site.button("Retry 2 items").click()
    expect(site.figure("Succeeded")).to_have_text("5")
    expect(site.state).to_have_text("completed")
    expect(site.region("Failures")).to_be_hidden()
    expect(site.rows("Items")).to_contain_text(["succeeded"] * 5)
    expect(site.control("Result")).to_contain_text('"succeeded": 5')
    expect(page.get_by_role("log").get_by_text("early").first).to_be_visible()
    assert page.get_by_role("log").inner_text().count("k0 early") == 1

    site.button("Download").click()
    expected = [(f"k{n}", "succeeded") for n in range(5)]
    lines = map(json.loads, site.download("JSON Lines").read_text().splitlines())
    assert [(line["key"], line["state"]) for line in lines] == expected
    rows = csv.DictReader(site.download("CSV").read_text("utf-8-sig").splitlines())
    assert [(row["key"], row["state"]) for row in rows] == expected
    header, *cells = openpyxl.load_workbook(site.download("Excel")).active.values
    assert [(row[header.index("key")], row[header.index("state")]) for row in cells] == expected
    site.control("Items to include").select_option("failed")
    assert site.download("JSON Lines").read_text() == ""
    page.keyboard.press("Escape")

    site.button("Sign out").click()
    expect(page.get_by_role("heading")).to_have_text(["Sign in"])
    assert site.context.cookies() == []
    site.control("API token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(site.state).to_have_text("completed")
    site.context.clear_cookies()  # As when the session runs out.
    page.evaluate("location.hash = '#/capacity'")
    expect(page.get_by_role("heading")).to_have_text(["Sign in"])


@pytest.mark.slow
def test_users_text_stays_text_and_long_lists_stay_bounded(site, fleet):
    page = site.page
    site.serve_with_worker()
    items = [
        Item(f"good {MARKUP}", {"say": [MARKUP], "id": BIG_ID, "odd": "\x00\ud800 论文", "wide": "w" * 5000}),
        Item(f"bad {MARKUP}", {"broken": MARKUP}),
        Item("talker", {"gate": "end"}),
        *(Item(f"plain-{n}", n) for n in range(57)),
    ]
    task = fleet.client.submit("chatty", items, params={MARKUP: MARKUP}, key=MARKUP)
    site.visit("tasks")
    expect(site.rows("Tasks")).to_contain_text([MARKUP])
    page.get_by_role("link", name=f"chatty #{task.id}").click()
    expect(page.get_by_role("log")).to_contain_text(f"good {MARKUP} {MARKUP} echo=")
    expect(site.rows("Failures")).to_contain_text([MARKUP])
    expect(site.control("Params")).to_contain_text(MARKUP)
    expect(site.rows("Items").first).to_contain_text("succeeded")
    fleet.open("end")

    page.get_by_role("link", name=f"good {MARKUP}").click()
    page.reload()
    dialog = page.get_by_role("dialog")
    for text in (MARKUP, str(BIG_ID), r"\u0000\ud800 论文"):
        expect(dialog.get_by_label("Result", exact=True)).to_contain_text(text)
    assert page.locator("main script, main img, dialog script, dialog img").count() == 0
    assert page.evaluate("window.ran") is None
    page.keyboard.press("Escape")
    expect(page).to_have_url(f"{site.url}/#/tasks/{task.id}")

    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    for step, first, count in [("Next", "plain-22", 25), ("Next", "plain-47", 10), ("Previous", "plain-22", 25)]:
        site.button(step).click()
        expect(site.rows("Items").first).to_contain_text(first)
        expect(site.rows("Items")).to_have_count(count)
    site.control("Search items").fill("PLAIN-5")
    expect(site.rows("Items").get_by_role("link")).to_have_text(["plain-5", *(f"plain-5{n}" for n in range(7))])
    page.reload()
    expect(site.control("Search items")).to_have_value("PLAIN-5")
    site.control("Item state").select_option("failed")
    expect(site.region("Items")).to_contain_text("No item matches")

    noisy = fleet.client.submit("chatty", [{"broken": "first of all"}])
    log = page.get_by_role("log")
    site.visit(f"tasks/{noisy.id}")
    expect(log).to_contain_text("first of all")
    site.control("Log level").select_option("problems")
    expect(log.locator("p")).to_have_text([re.compile("failed: .*first of all")])
    site.visit(f"tasks/{fleet.client.submit('chatty', [{'say': [f'line {n}' for n in range(600)]}]).id}")
    expect(log.locator("p").last).to_contain_text("line 599")
    expect(log.locator("p")).to_have_count(500)
    assert log.evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight") < 1


@pytest.mark.slow
def test_the_form_blames_the_field_and_a_task_can_be_steered(site, fleet, tmp_path):
    page = site.page
    site.serve()
    site.tolerated = ["status of 422", "status of 404"]
    site.visit("tasks")
    page.get_by_role("link", name="Submit the first one").click()
    site.control("Job").select_option("unlisted")
    expect(site.control("Listed by the job")).to_be_hidden()

    def refused(label, wrong, message, right):
        site.control(label).fill(wrong)
        site.button("Submit task").click()
        expect(site.fault(label)).to_contain_text(message)
        expect(site.control(label)).to_be_focused()
        expect(site.control(label)).to_have_value(wrong)
        site.control(label).fill(right)

    refused("Pasted items", "a,b\nc,d\ne,f", "the format “CSV”", "one")
    refused("Pasted items", '{"a": 1}\n{"a": ', "Line 2", "one")
    refused("Params", "zip=007\nnonsense", "Line 2", "")
    refused("Params", "[1]", "Params must be", f"zip=007\nurl=a?b=c:=d\nid:={BIG_ID}")
    page.get_by_text("More options").click()
    refused("Priority", "1,5", "whole number", "7")
    refused("Group", "x" * 201, "200 characters", MARKUP)
    refused("Max failed", "lots", "a count or a share", "5%")
    assert list(fleet.client.tasks()) == []

    book = openpyxl.Workbook()
    for row in [("name", "zip"), ("论文", "007"), ("b", "010")]:
        book.active.append(row)
    book.save(tmp_path / "items.xlsx")
    site.control("From a file").check()
    site.control("File of items").set_input_files(tmp_path / "items.xlsx")
    site.control("Key column").select_option("name")
    site.control("Task key").fill("march")
    refused("Sheet", "Other", "no sheet is named", "")
    site.button("Submit task").click()
    task = site.task
    params = {"zip": "007", "url": "a?b=c:=d", "id": BIG_ID}
    assert (task.status().key, task.status().priority, task.params) == ("march", 7, params)

    expect(site.region("Progress")).to_contain_text("No worker is serving the queue capped")
    site.button("Pause").click()
    expect(site.region("Progress")).to_contain_text("Paused until someone resumes it")
    expect(site.button("Resume")).to_be_focused()
    page.keyboard.press("Enter")
    site.button("Pause").wait_for()
    site.button("Cancel").click()
    expect(site.button("Keep the task")).to_be_focused()
    page.keyboard.press("Enter")
    assert task.status().state in ("pending", "processing")
    site.button("Cancel").click()
    site.button("Cancel the task").click()
    expect(site.state).to_have_text("cancelled")
    site.button("Retry 2 items").click()
    site.button("Retry").click()
    expect(site.button("Pause")).to_be_visible()
    assert [(item.key, item.data["zip"]) for item in task.items()] == [("论文", "007"), ("b", "010")]

    page.get_by_role("link", name="Submit another task like this one").click()
    site.control("Job").select_option("chatty")
    site.button("Submit task").click()
    assert (site.task.id, site.task.params, site.task.status().group) == ("2", params, MARKUP)

    site.visit("tasks?job=unlisted")
    expect(site.rows("Tasks")).to_contain_text(["unlisted #1"])
    expect(site.rows("Tasks")).to_have_count(1)
    site.control("State").select_option("failed")
    expect(page.get_by_role("main")).to_contain_text("No task matches")
    page.go_back()
    expect(site.control("State")).to_have_value("")
    for _ in range(7):  # Streams that were left open would use up the browser's six connections.
        with page.expect_response(re.compile("/events")):
            site.visit("tasks/1")
        site.visit("nowhere")
        expect(page.get_by_role("main")).to_contain_text("There is no such page")
    site.visit("tasks/99")
    expect(page.get_by_role("main")).to_contain_text("There is no task 99")


@pytest.mark.slow
def test_caps_show_their_use_and_can_be_edited(site, fleet):
    page = site.page
    site.serve_with_worker()
    site.tolerated = ["status of 422"]
    site.visit("capacity")
    queue, limit = site.rows("Queues").filter(has_text="capped"), site.rows("Limits")
    site.button("Edit queue capped").click()
    site.button("Save").click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert fleet.query("SELECT name FROM fanout.allowance WHERE operator_concurrency IS NOT NULL") == []
    site.button("Edit queue capped").click()
    page.keyboard.type("2\n")
    expect(queue).to_contain_text("0 of 2Set by an operator")

    task = fleet.client.submit("chatty", [{"gate": "end"}] * 5)
    expect(queue).to_contain_text(re.compile("2 of 2.*3 ready"))
    expect(site.rows("Workers")).to_contain_text(["2 of 8"])
    site.visit(f"tasks/{task.id}")
    expect(site.region("Progress")).to_contain_text("The queue capped is at its cap of 2")
    page.get_by_role("link", name="See capacity").click()
    site.button("Edit queue capped").click()
    site.button("Reset").click()
    expect(queue).to_contain_text("5 of 10Set in the code")

    site.button("Edit limit api").click()
    site.control("Rate").fill("fast")
    site.button("Save").click()
    expect(site.fault("Rate")).to_contain_text("is not like '600/minute'")
    site.control("Rate").fill("30/minute")
    site.button("Save").click()
    expect(limit).to_contain_text(re.compile("0 of 2Set in the code.*0 of 30/minuteSet by an operator"))


@pytest.mark.slow
def test_a_stalled_worker_is_named_with_its_cause(site, fleet):
    site.serve_with_worker(lease=3)
    task = fleet.client.submit("chatty", [{"gate": "end"}])
    site.visit("capacity")
    expect(site.rows("Workers")).to_contain_text(["1 of 8"])
    fleet.query("ALTER FUNCTION fanout.settle RENAME TO gone")
    fleet.open("end")
    expect(site.rows("Workers")).to_contain_text([re.compile("Stalled: .*does not exist")], timeout=30_000)
    site.visit(f"tasks/{task.id}")
    expect(site.region("Progress")).to_contain_text(re.compile("is stalled: .*does not exist"))


@pytest.mark.slow
def test_the_page_rides_out_the_database_and_the_server_going_away(site, fleet, proxy):
    page, banner = site.page, site.page.locator("#outage")
    site.tolerated = ["status of 503", "net::ERR_"]
    site.serve_with_worker(FANOUT_DATABASE_URL=proxy.url)
    task = fleet.client.submit("chatty", [{"say": ["before"]}, {"gate": "end", "fail_times": 1}])
    site.visit(f"tasks/{task.id}")
    expect(page.get_by_role("log")).to_contain_text("before")
    expect(site.figure("Succeeded")).to_have_text("1")
    proxy.refuse()
    proxy.drop()
    expect(banner).to_contain_text("The database is away.")
    expect(site.figure("Succeeded")).to_have_text("1")
    proxy.resume()
    expect(banner).to_be_hidden()
    site.server.terminate()
    expect(banner).to_contain_text("The server cannot be reached")
    fleet.open("end")
    site.serve(port=site.url.rpartition(":")[2])
    expect(site.state).to_have_text("completed")
    expect(page.get_by_role("log").locator("p")).to_contain_text(["before", "attempt 1 went wrong"])
    expect(page.get_by_role("log").locator("p")).to_have_count(2)
    expect(banner).to_be_hidden()


@pytest.mark.slow
def test_rates_leave_out_pauses_and_earlier_runs(site):
    def rates(*points):
        history = [
            {"at": f"2030-01-01T00:{at // 60:02}:{at % 60:02}Z", "state": state, "succeeded": good, "failed": bad}
            for at, state, good, bad in points
        ]
        return site.page.evaluate(
            """async (history) => {
                const { latestRun, currentRate, meanRate, spans } = await import("./static/js/task/rates.js");
                const run = latestRun(history);
                return [currentRate(run), meanRate(run), spans(run, 2).map((span) => [span.succeeded, span.failed])];
            }""",
            history,
        )

    site.serve()
    site.visit("tasks")
    start = [(0, "pending", 0, 0), (100, "processing", 0, 0), (130, "processing", 270, 30)]
    assert rates(*start, (160, "processing", 330, 30)) == [2, 6, [[9, 1], [2, 0]]]
    paused = [(130, "paused", 270, 30), (210, "processing", 270, 30), (220, "processing", 330, 30)]
    assert rates(*start, *paused) == [6, 9, [[4.5, 0.5], [1, 0]]]
    retried = [(130, "completed", 270, 30), (900, "processing", 270, 0), (910, "processing", 300, 0)]
    assert rates(*start, *retried) == [3, 3, [[3, 0], [3, 0]]]
