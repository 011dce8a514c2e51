"""The forms submit what is on screen, and the views show what is so."""

import re
import threading
from datetime import UTC, date, datetime, timedelta
from typing import Literal

import openpyxl
import pytest
from playwright.sync_api import expect
from pydantic import BaseModel, Field

from fanout_core import Item, PermanentError, RetryLater
from fanout_core.api.submission import scheduling
from fanout_core.supervisor.inline import inline_worker
from tests.support.uploads import declare_reader, upload
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


class Column(BaseModel):
    name: str


class Window(BaseModel):
    days: int = 7


class Optionals(BaseModel):
    note: str | None = Field(default_factory=lambda: "made")
    tags: list[str] = Field(default_factory=lambda: ["made"])
    maybe_tags: list[str] | None = None
    columns: list[Column] | None = None
    made_columns: list[Column] = Field(default_factory=lambda: [Column(name="made")])
    window: Window = Field(default_factory=lambda: Window(days=3))
    strict: bool = Field(default_factory=lambda: True)
    mode: Literal["a", "b"] | None = "a"
    prefix: str | None = ""
    since: date | None = date(2020, 1, 1)
    sizes: list[float] = []


def nothing(item, ctx):
    return None


@pytest.fixture
def page(site, app, tmp_path, monkeypatch):
    monkeypatch.setenv("FANOUT_UPLOADS", str(tmp_path / "uploads"))
    app.job("optionals", params=Optionals)(nothing)
    app.job("rows")(nothing)
    declare_reader(app).items(lambda params: [])
    with site.serving(app) as site.api:
        yield site.page


@pytest.fixture
def extraction(site, bundled):
    with site.serving(bundled):
        site.visit("submit?job=extract_documents")
        choose(site, {"a.txt": "size: 1"})
        yield bundled


def choose(site, files, label="Choose files"):
    listed = [{"name": name, "mimeType": "text/plain", "buffer": text.encode()} for name, text in files.items()]
    site.control(label).set_input_files(listed)


def hold(page, pattern):
    """Requests that wait until the test lets them go."""
    held = []
    page.route(pattern, held.append)
    return held


def arrived(page, held):
    wait_until(lambda: page.wait_for_timeout(20) or held)
    return held[0]


def task_of_uploads(site, app):
    made = site.api.post("/tasks", json={"job": "reader", "upload": upload(site.api, {"a.txt": b"a"})})
    return app.task(made.json()["id"])


def test_a_param_that_is_left_blank_keeps_its_default(site, page):
    site.visit("submit?job=optionals")
    site.control("Pasted items").fill("one")
    site.submit()
    assert site.task.params == Optionals().model_dump(mode="json")


@pytest.mark.parametrize(
    "params",
    [
        {"note": None, "tags": [], "maybe_tags": [], "columns": [], "made_columns": [], "mode": None, "prefix": None},
        {"note": "", "tags": ["a, b"], "maybe_tags": ["", " "], "columns": None, "prefix": "a\r\n", "since": None},
    ],
)
def test_a_rerun_keeps_each_param_that_is_not_edited_also_through_a_reload(site, page, app, params):
    first = app.submit("optionals", [1], params=params)
    site.visit(f"submit?like={first.id}")
    site.control("Sizes").fill("1")
    page.reload()
    site.submit()
    assert site.task.params == first.params | {"sizes": [1]}


def test_a_list_that_is_emptied_is_empty(site, page, app):
    site.visit(f"submit?like={app.submit('optionals', [1]).id}")
    site.control("Tags").fill("")
    site.button("Remove row 1").last.click()
    site.submit()
    assert (site.task.params["tags"], site.task.params["made_columns"]) == ([], [])


def test_a_date_that_does_not_exist_and_commas_inside_numbers_get_a_message(site, page, app):
    site.visit("submit?job=optionals")
    site.control("Pasted items").fill("one")
    for label, text, message, right in [
        ("Since", "2025-02-30", "There is no such date", "2025-02-28"),
        ("Since", "30/02/2025", "Give a date such as", "2025-02-28"),
        ("Sizes", "1,000, 2,000", "no comma inside a number", "1,2,3"),
        ("Sizes", "1,5", "no comma inside a number", "1000, 2000"),
    ]:
        site.control(label).fill(text)
        site.submit()
        expect(site.fault(label)).to_contain_text(message)
        site.control(label).fill(right)
    assert list(app.tasks()) == []
    site.submit()
    assert (site.task.params["since"], site.task.params["sizes"]) == ("2025-02-28", [1000, 2000])


@pytest.mark.parametrize("typed", ["trial, cohort, other\n", "trial, cohort\nother", "trial\ncohort\nother"])
def test_enter_among_choices_merges_none(site, extraction, typed):
    site.control("Name, row 1").fill("design")
    site.control("Type, row 1").select_option("choice")
    site.control("Choices, row 1").press_sequentially(typed)
    assert list(extraction.tasks()) == []
    site.submit()
    assert site.task.params["fields"][0]["choices"] == ["trial", "cohort", "other"]


@pytest.mark.parametrize("label", ["Encoding", "Sheet"])
def test_enter_in_a_files_setting_shows_the_items_and_submits_nothing(site, page, app, tmp_path, label):
    (tmp_path / "a.csv").write_text("name\nZoë\n")
    book = openpyxl.Workbook()
    for sheet, name in [(book.active, "Zoë"), (book.create_sheet("Second"), "Other")]:
        sheet.append(["name"]), sheet.append([name])
    book.save(tmp_path / "a.xlsx")
    name, typed, shown = {"Encoding": ("a.csv", "cp1251", "ZoГ«"), "Sheet": ("a.xlsx", "Second", "Other")}[label]
    site.visit("submit?job=rows")
    site.control("From a file").check()
    site.control("File of items").set_input_files(tmp_path / name)
    expect(site.rows("Preview")).to_have_text(["Zoë"])
    site.control(label).press_sequentially(f"{typed}\n")
    expect(site.rows("Preview")).to_have_text([shown])
    expect(page.locator("form[aria-busy]")).to_have_count(0)
    assert (list(app.tasks()), [url for url in site.requests if url.endswith("tasks/upload")]) == ([], [])


@pytest.mark.parametrize("job", ["reader", "rows"])
def test_a_budget_that_is_typed_during_the_upload_applies(site, page, job):
    held = hold(page, re.compile("/uploads/.*/files/|/tasks/upload"))
    site.visit(f"submit?job={job}")
    choose(site, {"a.txt": "a"}) if job == "reader" else site.control("Pasted items").fill("a")
    site.submit()
    request = arrived(page, held)
    site.control("Budget").fill("usd=5")
    request.continue_()
    assert site.task.status().budget == {"usd": 5}


def test_closing_add_items_stops_the_upload(site, page, app):
    task, held = task_of_uploads(site, app), hold(page, "**/uploads/*/files/*")
    site.tolerated = ["net::ERR_ABORTED"]
    site.visit(f"tasks/{task.id}")
    site.button("Add items").click()
    choose(site, {"b.txt": "b"})
    site.button("Add the items").click()
    arrived(page, held)
    with page.expect_event("requestfailed", lambda request: request.method == "PUT"):
        page.keyboard.press("Escape")
    site.button("Add items").click()
    expect(page.get_by_role("dialog")).to_contain_text("1 document")
    assert (task.status().total, [url for url in site.requests if "/add" in url.replace("/adding.js", "")]) == (1, [])


def test_two_files_of_one_name_are_two_documents_and_one_chosen_twice_is_one(site, page, tmp_path):
    paths = [tmp_path / folder / "report.txt" for folder in "abc"]
    for path in paths:
        path.parent.mkdir()
        path.write_text(path.parent.name)
    site.visit("submit?job=reader")
    for chosen in (paths[:2], paths[:1], paths[2:]):
        site.control("Choose files").set_input_files(chosen)
    expect(page.get_by_role("main")).to_contain_text("a number tells them apart: report (3).txt")
    expect(site.control("What will run")).to_have_text("3 items will run.")
    site.control("Sample").fill("2")
    expect(site.control("What will run")).to_have_text("2 of 3 items will run, and then the task pauses.")
    site.submit()
    sent = {
        item.key: site.api.get(f"/tasks/{item.task_id}/document/file", params={"key": item.key}).text
        for item in site.task.items()
    }
    assert sent == {"report.txt": "a", "report (2).txt": "b", "report (3).txt": "c"}


def test_fields_with_no_llm_on_any_worker_are_refused_before_the_upload(site, extraction):
    with inline_worker(extraction):
        wait_until(lambda: extraction.broker.session.host.shared.ready)
        site.control("Name, row 1").fill("size")
        site.submit()
        expect(site.page.get_by_role("alert").filter(has_text="needs an LLM: set FANOUT_LLM_URL")).to_be_visible()
        assert [url for url in site.requests if "/files/" in url] == []
        site.button("Remove row 1").click()
        site.submit()
        expect(site.figure("Succeeded")).to_have_text("1")


@pytest.mark.parametrize(
    "pasted",
    [
        "Type\tField name\tOptions\ninteger\tsize\nBoolean\tblind\nenum\tarm\ta, b\nblob\todd",
        'size\t"How\nmany?"\tint\nblind\t\tYes/No\narm\t\tchoice\ta, b\nodd\t\tblob\n',
        "size\tinteger\nblind\tbool\narm\tchoice\ta, b\nodd\tblob",
    ],
)
def test_pasted_fields_are_understood_or_marked(site, extraction, pasted):
    site.paste("Name, row 1", pasted)
    expect(site.fault("Type, row 4")).to_contain_text("“blob” is not a choice")
    site.submit()
    expect(site.control("Type, row 4")).to_be_focused()
    site.control("Type, row 4").select_option("date")
    site.submit()
    assert [(field["name"], field["type"], field["choices"]) for field in site.task.params["fields"]] == [
        ("size", "number", []),
        ("blind", "yes_no", []),
        ("arm", "choice", ["a", "b"]),
        ("odd", "date", []),
    ]


def test_a_corrected_file_of_items_keeps_the_key_column(site, page):
    site.tolerated = ["status of 422"]
    site.visit("submit?job=rows")
    site.control("From a file").check()
    choose(site, {"items.csv": "id,dose\np1,1\n"}, "File of items")
    site.control("Key column").select_option("id")
    choose(site, {"other.csv": "name,dose\np1,2\n"}, "File of items")
    site.submit()
    expect(page.get_by_role("alert").filter(has_text="'id'")).to_be_visible()
    choose(site, {"items, corrected.csv": "id,dose\n" + "".join(f"p{n},2\n" for n in range(1200))}, "File of items")
    expect(site.control("What will run")).to_have_text("1,200 items will run.")
    site.submit()
    assert next(site.task.items()).key == "p0"


def test_a_task_or_a_schedule_whose_items_all_failed_looks_so_and_is_found(site, page, app):
    @app.job("broken")
    def broken(item, ctx):
        raise PermanentError("no")

    app.schedule("yearly", broken, cron="0 7 1 1 *", items=[1])
    for days in (366, 0):
        scheduling.run_due(app.backend, app.declared_schedules, datetime.now(UTC) - timedelta(days))
    [task], fine = list(app.tasks()), app.submit("rows", [1])
    with inline_worker(app):
        app.wait([task, fine], 60)
    for place in ("tasks?has_failures=true", "schedules", f"tasks/{task.id}"):
        site.visit(place)
        expect(page.get_by_role("main").locator(".badge").first).to_have_text("all failed")
        expect(page.locator(".badge.good")).to_have_count(0)


@pytest.mark.parametrize("wait", ["sleep", "retry"])
def test_time_left_counts_items_that_wait(site, page, app, wait):
    @app.job("waits")
    def waits(item, ctx):
        if item.data == 0 and wait == "sleep":
            ctx.sleep("nap", 3000)
        elif item.data == 0:
            raise RetryLater(3000)

    task = waits.submit(range(30))
    with inline_worker(app):
        site.visit(f"tasks/{task.id}")
        expect(site.figure("Succeeded")).to_have_text("29")
        expect(site.figure("Time left")).to_have_text(re.compile(r"^≥ (4[6-9]|5\d) min"))


@pytest.mark.parametrize("task_is", ["open", "closed"])
def test_a_row_follows_a_redo_by_someone_else(site, page, app, task_is):
    runs, gate = [], threading.Event()

    @app.job("counts")
    def counts(item, ctx):
        if item.data == 29 and task_is == "open":
            gate.wait(120)
        runs.append(item.key)
        return f"run {runs.count(item.key)}"

    task = counts.submit(range(30))
    with inline_worker(app):
        try:
            wait_until(lambda: task.status().succeeded >= 29)
            site.visit(f"tasks/{task.id}")
            expect(site.rows("Items")).to_contain_text(["run 1"] * 25)
            task.redo(["0"])
            expect(site.rows("Items").first).to_contain_text("run 2")
        finally:
            gate.set()


def test_a_previews_values_stay_under_their_headings_on_a_phone(site, page):
    page.set_viewport_size({"width": 360, "height": 700})
    site.visit("submit?job=rows")
    site.control("Pasted items").fill("first\tsecond\tthird\na\tb\tc\nd\t\tlast")
    cell, heading = page.get_by_role("cell", name="last"), page.get_by_role("columnheader", name="third")
    assert cell.bounding_box()["x"] == heading.bounding_box()["x"]


def test_a_task_of_uploads_is_not_offered_its_jobs_listing(site, page, app):
    for task, offered in [(task_of_uploads(site, app), 0), (app.submit("reader", [Item("a")]), 1)]:
        site.visit(f"tasks/{task.id}")
        site.button("Add items").click()
        for step in (lambda: page.keyboard.press("Escape") or site.follow("Rerun"), lambda: None):
            expect(site.control("Upload documents")).to_be_visible()
            expect(site.control("Listed by the job")).to_have_count(offered)
            step()


def test_a_subtasks_rows_cannot_be_ticked_for_a_redo(site, page, app):
    parent = app.job("parent")(lambda item, ctx: ctx.map("parts", app.jobs["rows"], [1]).id)
    task = parent.submit([1])
    with inline_worker(app):
        task.wait(60)
    for shown, boxes in [(task.id, 1), (task.item("0").result, 0)]:
        site.visit(f"tasks/{shown}")
        expect(page.get_by_role("heading", level=1)).to_contain_text(f"#{shown}")
        expect(site.rows("Items")).to_contain_text(["succeeded"])
        expect(page.get_by_role("checkbox")).to_have_count(boxes)


def test_resuming_a_sample_that_shows_no_cost_asks_for_a_budget(site, page, app):
    task = app.submit("rows", range(3), sample=1)
    with inline_worker(app):
        task.wait(60, stop_on_pause=True)
    site.visit(f"tasks/{task.id}")
    site.button("Resume").click()
    expect(page.get_by_role("dialog")).to_contain_text("What the rest will cost is unknown")
    expect(site.control("Budget")).to_be_focused()
    expect(page.get_by_role("dialog")).to_contain_text("2 items will run.")
    expect(site.control("Economy")).to_be_hidden()
