"""Someone who has read no docs takes thirty documents to a checked spreadsheet, in the page alone."""

import json
import re
from datetime import datetime

import openpyxl
import pytest
from playwright.sync_api import expect

from fanout_core.supervisor.inline import inline_worker
from fanout_workers.samples import make_pdf, write_samples
from tests.support.llm import MockLLM, completion
from tests.support.uploads import upload
from tests.watching.support import client_for

pytestmark = pytest.mark.slow

FIELDS = """Field\tQuestion\tType\tOptions
size\tHow many people took part?\tinteger
design\tHow were they studied?\tchoice\ttrial, cohort
blind\tWas it blinded?\tboolean
ended\tWhen did it end?\tdate
sites\tWhere was it run?\tlist
"""
METHODS = (
    "Methods\nAdults who came to one of our clinics with a cough of more than three weeks were asked to take part. "
    "We enrolled {} adults between March and September. The study was a randomised trial, and it was run in Oslo.\n"
    "Nobody who assessed an outcome knew the allocation. Follow-up ended on 2024-02-29."
)


def paper(size, last=""):
    return make_pdf([f"Honey for a lasting cough\nA report on {size} adults", METHODS.format(size) + last])


def model(body):
    """It errs about the paper of 101 adults, and counts those who left if it is asked to."""
    text = body["messages"][-1]["content"]
    said = {name: {"quote": None, "value": None} for name in ("size", "design", "blind", "ended", "sites")}

    def say(name, quote, value):
        said[name] = {"quote": quote, "value": value}

    if receipt := re.search("4 ink cartridges", text):
        say("size", receipt[0], 4)
    elif found := re.search(r"We\senrolled\s(\d+)\sadults", text):
        say("size", found[0], int(found[1]))
        say("design", "The study was a randomised trial", "trial")
        say("blind", "Nobody who assessed an outcome knew the allocation", True)
        say("ended", "Follow-up ended on 2024-02-29", "2024-02-29")
        say("sites", "it was run in Oslo", ["Oslo"])
        if found[1] == "101":
            say("size", "A total of 110 patients were randomised", 110)
            say("design", "a prospective cohort", "cohort")
            say("blind", "Nobody who assessed an outcome ... knew the allocation at all", True)
        if found[1] == "102":
            say("ended", "Follow-up ended", "last spring")
            say("sites", "in Oslo and Bergen", ["Oslo", "Bergen"])
        if "finished" in json.dumps(body) and "Three left" in text:
            say("size", "Three left", int(found[1]) - 3)
    return completion(json.dumps(said))


@pytest.fixture
def papers(tmp_path, with_ocr):
    (folder := tmp_path / "papers").mkdir()
    for number in range(27):
        (folder / f"{number:02}.pdf").write_bytes(paper(100 + number, "\nThree left early." * (number == 3)))
    (folder / "27.html").write_text("<script>alert(1)</script><p>We enrolled <b>127</b> adults &lt;img src=x&gt;")
    write_samples(tmp_path / "samples", scan=True)
    (tmp_path / "samples/scans/receipt.pdf").rename(folder / "00 scan.pdf")
    (folder / "broken.pdf").write_bytes(paper(1)[:200])
    (folder / "notes.doc").write_text("no document")
    return folder


@pytest.fixture
def page(site, bundled, monkeypatch):
    with MockLLM() as llm:
        llm.rule = model
        for name, value in (
            llm.environment | {"FANOUT_LLM_INPUT_PRICE": "0.5", "FANOUT_LLM_OUTPUT_PRICE": "2"}
        ).items():
            monkeypatch.setenv(name, value)
        with site.serving(bundled), inline_worker(bundled):
            yield site.page


def submit(site, page, papers):
    site.visit("submit")
    site.drop(page.get_by_role("group", name="Documents"), papers)
    site.paste("Name, row 1", FIELDS)
    site.control("Quotations").check()
    expect(site.control("What will run")).to_have_text("30 items will run.")
    site.submit()
    expect(site.state).to_have_text("completed", timeout=240_000)
    assert (site.task.status().succeeded, site.task.status().failed) == (29, 1)


def look_at_sources(site, page):
    document = site.region("Document")
    site.follow("100")
    expect(document.get_by_role("img", name="Page 2 of papers/00.pdf")).to_be_visible()
    expect(document.locator("mark")).to_be_in_viewport()
    site.control("Find in the document").fill("lasting cough")
    page.keyboard.press("Enter")
    expect(document).to_contain_text("Page 1 of 2")
    page.keyboard.press("Escape")
    site.follow("4")
    expect(document.locator("mark")).to_be_in_viewport()
    mark, picture = document.locator("mark").bounding_box(), document.get_by_role("img").bounding_box()
    assert 0.5 < (mark["y"] + mark["height"] / 2 - picture["y"]) / picture["height"] < 0.65  # The second of its lines.
    page.keyboard.press("Escape")
    site.visit(f"tasks/{site.task.id}?check=28&field=size")
    expect(site.control("Page")).to_have_text("We enrolled 127 adults <img src=x>")
    expect(document.locator("mark")).to_have_text("We enrolled 127 adults")
    page.keyboard.press("Escape")


def check_by_keyboard(site, page):
    value, left, keys = site.control("Value"), site.control("Left to check"), page.keyboard

    def at(name, remaining):
        expect(site.control("Field").locator(":checked")).to_have_text(name)
        expect(left).to_have_text(f"{remaining} left to check")
        expect(value).to_be_focused()

    expect(page.get_by_role("main")).to_contain_text("9 answers to check, in 3 items")
    page.get_by_role("link", name="Check answers").press("Enter")
    at("size", 9)
    keys.type("1,01\n")
    expect(site.fault("Value")).to_have_text("Give a number, such as 1.5.")
    value.fill("101")
    keys.press("Enter")
    at("design", 8)
    keys.press("PageDown")
    at("blind", 8)
    expect(site.region("Document")).to_contain_text("Only pieces of the passage")
    keys.press("PageUp")
    at("design", 8)
    keys.type("t\n")
    at("blind", 7)
    keys.press("Enter")
    at("ended", 6)
    keys.type("2024-02-30\n")
    expect(site.fault("Value")).to_have_text("There is no such date.")
    value.fill("2024-02-29")
    keys.press("Enter")
    at("sites", 5)
    value.fill("Oslo")
    keys.press("Shift+Enter")
    keys.type("Bodø, Nordland\n")
    at("design", 4)
    page.set_viewport_size({"width": 360, "height": 700})
    assert site.overflow() == 0
    page.set_viewport_size({"width": 1280, "height": 720})
    keys.press("PageDown")
    for name, remaining in [("blind", 4), ("ended", 3), ("sites", 2)]:
        at(name, remaining)
        keys.press("Enter")
    site.button("Go through them").press("Enter")
    at("design", 1)
    keys.type("n\n")
    expect(page.get_by_role("dialog")).to_contain_text("No answer is left to check")


def check_the_spreadsheet(site, tmp_path):
    book = openpyxl.load_workbook(site.download("Download the spreadsheet"))
    site.page.keyboard.press("Escape")
    assert book.sheetnames == ["Answers", "Fields", "Details"]
    header, *cells = book.active.values
    rows = {row[0].removeprefix("papers/"): dict(zip(header, row, strict=True)) for row in cells}
    assert len(cells) == 31
    assert list(rows["00.pdf"].items())[1:6] == [
        ("not read", None),
        ("size", 100),
        ("size (quotation)", "We enrolled 100 adults"),
        ("size (page)", 2),
        ("size (check)", "quotation found"),
    ]
    one, two = rows["01.pdf"], rows["02.pdf"]
    assert list(one.values())[2:7] == [101, None, None, "corrected by a person; the model gave 110", "trial"]
    assert (one["blind"], one["blind (check)"]) == (True, "accepted by a person")
    assert (two["ended"], two["sites"]) == (datetime(2024, 2, 29), "Oslo; Bodø, Nordland")
    assert (rows["27.html"]["design"], rows["00 scan.pdf"]["note"]) == (None, "OCR read page 1")
    assert {name: row["not read"] for name, row in rows.items() if row["not read"] or row["to check"]} == {
        "broken.pdf": "the file is corrupt, or is not a PDF",
        "notes.doc": "it is not a kind of file that can be read",
    }
    texts = [str(cell) for sheet in book for row in sheet.values for cell in row]
    assert [text for text in texts if str(tmp_path) in text or "{" in text] == []


def replace_a_file(site, page, papers, tmp_path):
    (tmp_path / "05.pdf").write_bytes(paper(555))
    (tmp_path / "late.pdf").write_bytes(paper(556))
    site.button("Add items").click()
    site.control("Choose files").set_input_files([tmp_path / "05.pdf", tmp_path / "late.pdf", papers / "06.pdf"])
    site.button("Add the items").click()
    expect(page.get_by_role("dialog")).to_contain_text(
        "1 newlate.pdf1 the same, and skippedpapers/06.pdf1 changedpapers/05"
    )
    expect(site.control("What will run")).to_have_text("1 item will run.")
    site.control("Replace those that have changed").check()
    expect(site.control("What will run")).to_have_text("2 items will run.")
    assert site.task.status().total == 30
    site.button("Add the items").click()
    expect(site.control("Last edit")).to_contain_text("Added 1 new item. Replaced 1 that had changed. Skipped 1")
    expect(site.rows("Items").nth(6)).to_contain_text(re.compile("papers/05.pdf.*555"))
    expect(site.figure("Succeeded")).to_have_text("30")


def compare(site, page, tmp_path):
    first = site.task.id
    known = openpyxl.Workbook()
    for row in [("Reviewer", "Paper", "Size"), ("A", "00.pdf", 100), ("A", "01.pdf", 101), ("B", "03.pdf", 100)]:
        known.active.append(row)
    known.save(tmp_path / "known.xlsx")
    site.drop(site.region("Progress"), tmp_path / "late.pdf")
    expect(site.region("Comparison")).to_contain_text("To add documents to the task, use Add items")
    site.drop(site.region("Progress"), tmp_path / "known.xlsx")
    expect(site.rows("Agreement")).to_have_text([re.compile("^size66.6%2 of 31 from a person")])
    expect(site.rows("Differences")).to_have_text(["papers/03.pdfsize103100"])

    site.follow("Rerun")
    site.control("What to look for, row 1").fill("How many people finished?")
    expect(site.control("What will run")).to_have_text("31 items will run.")
    site.submit()
    expect(page.get_by_role("link", name=f"A rerun of task #{first}")).to_be_visible()
    expect(site.state).to_have_text("completed", timeout=120_000)
    expect(site.rows("Items").nth(4).locator(".changed")).to_have_text(["changed from 103"])
    expect(site.rows("Items").nth(5).locator(".changed")).to_have_count(0)
    site.button("Compare").click()
    site.button(f"Compare with task #{first}").click()
    expect(site.rows("Agreement")).to_have_count(5)
    expect(site.rows("Differences").filter(has_text="03.pdf")).to_have_text(["papers/03.pdfsize100103"])
    page.set_viewport_size({"width": 360, "height": 700})
    assert site.overflow() == 0


@pytest.mark.timeout(480)  # It has OCR, and two tasks of thirty documents.
def test_thirty_documents_become_a_checked_spreadsheet(site, page, papers, tmp_path):
    submit(site, page, papers)
    look_at_sources(site, page)
    check_by_keyboard(site, page)
    check_the_spreadsheet(site, tmp_path)
    replace_a_file(site, page, papers, tmp_path)
    compare(site, page, tmp_path)


def test_a_document_that_failed_can_be_filled_in_and_that_can_be_taken_back(site, page, bundled):
    body = {"job": "extract_documents", "params": {"fields": "size"}}
    with client_for(site.url) as api:
        sent = upload(api, {"broken.pdf": paper(1)[:200], "fine.txt": b"Words"}, "extract_documents")
        task = bundled.task(api.post("/tasks", json=body | {"upload": sent}).json()["id"])
    task.wait(60)
    site.tolerated = ["status of 409"]
    site.visit(f"tasks/{task.id}?key=broken.pdf")
    site.follow("Open the document")
    expect(site.region("Document")).to_contain_text("The file is corrupt")
    assert site.download("Download the file").read_bytes() == paper(1)[:200]
    site.control("Value").fill("12")
    site.button("Save the correction").click()
    expect(site.rows("Answers")).to_contain_text(["12 corrected"])
    assert task.item("broken.pdf").correction == {"size": "12"}
    page.keyboard.press("Escape")
    site.follow("12")
    site.button("Take it back").click()
    expect(site.control("Value")).to_have_value("")
    assert task.item("broken.pdf").correction == {}
