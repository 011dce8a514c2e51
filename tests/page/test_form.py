"""The form that submits a task, in Chromium."""

import re
from typing import Literal

import openpyxl
import pytest
from playwright.sync_api import expect
from pydantic import BaseModel, Field

BIG_ID = 2**63 - 1


class Column(BaseModel):
    name: str
    kind: Literal["text", "number"] = "text"
    choices: list[str] = []


class Window(BaseModel):
    days: int = Field(7, le=30)


class Question(BaseModel):
    prompt: str = Field(description="What to ask about each item.")
    columns: list[Column] | str | None = None
    temperature: float = 0.5
    seed: int | None = 1
    strict: bool = True
    window: Window = Window()
    extra: dict[str, int] = {}


@pytest.mark.slow
def test_params_get_controls_and_messages_nothing_is_lost_and_one_press_makes_one_task(site, app):
    page, main = site.page, site.page.get_by_role("main")
    app.job("ask", params=Question)(lambda item, ctx: None)
    app.job("other")(lambda item, ctx: None)
    site.tolerated = ["status of 422", "status of 404", "status of 401", "net::ERR_FAILED"]
    with site.serving(app):
        site.visit("submit?job=aks")
        expect(main).to_contain_text("No job is named “aks”")
        expect(site.control("Job")).to_have_value("")
        site.visit("submit?like=99")
        expect(main).to_contain_text("There is no task 99")
        site.visit("submit?job=ask")
        expect(site.control("Prompt")).to_have_accessible_description("What to ask about each item.")
        expect(site.control("Temperature")).to_have_value("0.5")

        site.control("Pasted items").fill("one\ntwo")
        site.control("Temperature").fill("0,7")
        site.submit()
        expect(site.fault("Temperature")).to_have_text("Give a number, such as 1.5.")
        page.reload()
        expect(site.control("Temperature")).to_have_value("0,7")
        site.control("Temperature").fill("0.7")
        site.control("Days").fill("31")
        site.paste("Name, row 1", "size\tNumber\nspare\ndesign\t\ttrial, cohort\n")
        site.button("Remove row 2").click()
        site.button("Add a row").click()
        site.button("Add a row").click()
        site.control("Choices, row 4").fill("x")
        site.submit()
        expect(site.fault("Prompt")).to_have_text("Fill this in")
        expect(site.control("Prompt")).to_be_focused()
        expect(site.fault("Name, row 4")).to_have_text("Fill this in")
        expect(site.fault("Days")).to_have_text("It should be at most 30")
        expect(page.locator(".fault:visible")).to_have_count(3)
        site.button("Remove row 4").click()
        site.control("Prompt").fill("Two\nlines")
        site.control("Days").fill("30")
        site.control("Seed").fill(str(BIG_ID))
        site.control("Strict").uncheck()

        site.button("Edit the params as JSON").click()
        right = site.control("Params").input_value()
        site.control("Params").fill(right.replace("temperature", "temprature"))
        site.submit()
        expect(site.fault("Params")).to_contain_text("temprature: unknown; the params are prompt,")
        site.control("Params").fill(right)
        site.button("Edit the params in the form").click()
        page.get_by_text("More options").click()
        site.control("Priority").fill("9" * 12)
        site.submit()
        expect(site.fault("Priority")).to_have_text("It should be at most 2147483647")
        for label, text in [("Priority", "3"), ("Max failed", "5%"), ("Sample", "1"), ("Budget", "usd=2")]:
            site.control(label).fill(text)
        assert list(app.tasks()) == []

        site.follow("Capacity")
        site.follow("Submit")
        page.route("**/tasks/upload", lambda route: route.fulfill(status=401, json={"detail": "sign in"}), times=1)
        site.submit()
        site.control("API token").fill("the session has ended")
        page.keyboard.press("Enter")

        page.route("**/tasks/upload", lambda route: (route.fetch(), route.abort()), times=1)
        site.submit()
        expect(main).to_contain_text("makes no second one")
        [first] = app.tasks()
        site.button("Submit task").dblclick(delay=50)
        assert (site.task.id, list(app.tasks())) == (first.id, [first])
        columns = [("size", "number", []), ("design", "text", ["trial", "cohort"])]
        assert first.params == {
            "prompt": "Two\nlines",
            "columns": [{"name": name, "kind": kind, "choices": choices} for name, kind, choices in columns],
            "temperature": 0.7,
            "seed": BIG_ID,
            "strict": False,
            "window": {"days": 30},
            "extra": {},
        }

        site.follow("Submit another task like this one")
        expect(site.control("Max failed")).to_have_value("5%")
        site.submit()
        second = site.task
        assert (second.params, [item.data for item in second.items()]) == (first.params, ["one", "two"])
        options = "SELECT DISTINCT priority, max_failed_percent, first_sample, budget::text FROM fanout.task"
        assert (len(list(app.tasks())), len(site.fleet.query(options))) == (2, 1)

        third = app.submit("other", [1], params={"of": "the third"})
        site.visit(f"submit?like={first.id}")
        site.control("Seed").fill("")
        site.visit(f"submit?like={third.id}")
        expect(site.control("Params")).to_have_value(re.compile("the third"))
        page.go_back()
        site.submit()
        assert site.task.params == first.params | {"seed": None}


@pytest.mark.slow
def test_pasted_cells_and_files_are_previewed_and_refused_in_plain_words(site, app, tmp_path):
    page, preview = site.page, site.page.get_by_role("table", name="Preview").locator("th, td")
    app.job("rows")(lambda item, ctx: None)
    site.tolerated = ["status of 422"]
    with site.serving(app):
        site.visit("submit")
        site.control("Pasted items").fill("Name, first\tage\nAda, A\t36\nBo, B")
        expect(preview).to_have_text(["Name, first", "age", "Ada, A", "36", "Bo, B", ""])
        expect(site.control("Key column").locator("option")).to_have_text([re.compile("None"), "Name, first", "age"])
        site.control("Pasted items").fill("name\nAda\nBo")
        expect(preview).to_have_text(["Item", "name", "Ada", "Bo"])
        site.control("The first line is a heading").check()
        site.control("Pasted items").fill("Name, first\nAda, A\nBo, B")
        expect(preview).to_have_text(["Name, first", "Ada, A", "Bo, B"])
        site.control("Format").select_option("TSV")

        site.control("From a file").check()
        chosen, path = site.control("File of items"), tmp_path / "items.csv"
        (tmp_path / "units.csv").write_text("id,dose\n,mg\np1,2.5\n")
        chosen.set_input_files(tmp_path / "units.csv")
        expect(page.get_by_text("give the rows “1,3-” to leave it out")).to_be_visible()
        site.control("Rows").fill("1,3-")
        expect(preview).to_have_text(["id", "dose", "p1", "2.5"])
        for content, message in [
            ("", "items.csv, line 1: the file is empty"),
            ("name,age\n", "There are no items in this"),
            ("name,age\nAda,36,extra\n", "items.csv, line 2: 'extra' is in column 3"),
        ]:
            path.write_text(content)
            chosen.set_input_files([])
            chosen.set_input_files(path)
            site.submit()
            expect(site.fault("File of items")).to_contain_text(message)
        assert site.fault("File of items").inner_text().startswith("items.csv")
        path.write_text("name,age\nAda,36\n")
        site.submit()
        expect(site.fault("File of items")).to_have_text("items.csv has changed since you chose it. Choose it again.")
        assert list(app.tasks()) == []

        path.write_text("name,text\n" + f"Ada,{'x' * 50_000}\n" * 100)  # Only its start is sent for the preview.
        chosen.set_input_files(path)
        expect(page.get_by_role("main")).to_contain_text("More than 5 items")
        site.control("Format").select_option("CSV")

        book = openpyxl.Workbook()
        for row in [("title", "year"), ("Ice", 1999)]:
            book.active.append(row)
        book.save(tmp_path / "items.xlsx")
        chosen.set_input_files(tmp_path / "items.xlsx")
        site.control("Key column").select_option("title")
        site.follow("Tasks")
        site.follow("Submit")
        expect(preview).to_have_text(["title", "year", "Ice", "1999"])
        site.submit()
        assert [(item.key, item.data) for item in site.task.items()] == [("Ice", {"title": "Ice", "year": 1999})]
