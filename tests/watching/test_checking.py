"""What the page needs in order to check answers: their documents, what is left, and what an edit would change."""

import io

import openpyxl
import pypdfium2 as pdfium
import pytest
from PIL import Image

from fanout_core import InvalidInput, Item, PermanentError
from fanout_core.documents import Page, passages, viewing
from fanout_core.supervisor.inline import inline_worker
from fanout_workers.samples import make_pdf
from tests.support.postgres import query
from tests.support.uploads import upload
from tests.watching.support import serving


@pytest.fixture
def api(app, tmp_path, monkeypatch):
    monkeypatch.setenv("FANOUT_UPLOADS", str(tmp_path / "uploads"))
    monkeypatch.setenv("FANOUT_DOCUMENTS_ROOT", str(tmp_path / "root"))
    (tmp_path / "root").mkdir()
    app.job("reader", files=[".txt", ".pdf", ".html", ".tif"])(lambda item, ctx: {"text": "What was read"})
    app.job("echo")(echo)
    with serving(app) as client:
        yield client


def echo(item, ctx):
    if item.data == "fail":
        raise PermanentError("it was told to")
    return ctx.params.get(item.key, item.data)


def submit(api, files, **more):
    made = api.post("/tasks", json={"job": "reader", "upload": upload(api, files), **more})
    return f"/tasks/{made.raise_for_status().json()['id']}"


def finished(app, task):
    with inline_worker(app):
        task.wait(60)
    return task


@pytest.mark.parametrize(
    ("text", "passage", "marked"),
    [
        ("We en-\nrolled  120 “adults”.", 'we enrolled 120 "adults"', ["We en-\nrolled  120 “adults"]),
        ("2.5 mg, then 5 mg, then 15 mg", "5 mg", ["5 mg"]),
        ("n = 120 and n = 12.", "n = 12", ["n = 12"]),
        ("1.5 or 15", "15", ["15"]),
        ("A ﬁne cafe\u0301 of 1,200", "fine café of 1200", ["ﬁne cafe\u0301 of 1,200"]),
        ("共有一百二十名患者", "一百二十名", ["一百二十名"]),
        ("anything", "…", []),
    ],
)
def test_a_passage_is_marked_however_it_is_set_but_never_inside_another_number(text, passage, marked):
    assert [text[start:end] for start, end in passages.whole(text, passage)] == marked


def test_a_passage_is_marked_across_two_parts_or_in_pieces_and_in_the_lines_of_a_scan():
    text = "x" * (viewing.STRETCH - 7) + " We enrolled 120 adults, all of them well, from three clinics"
    views = [viewing.view_text(text, page, "We enrolled 120", onward=False) for page in (1, 2)]
    assert [view.text[1] for view in views] == ["We enr", "olled 120"]
    assert "".join(piece for view in views for piece in view.text) == text
    cut = viewing.view_text(text, 1, "120 adults, all ... from three clinics", onward=True)
    assert (cut.page, cut.found, cut.text[1::2]) == (2, "pieces", ["120 adults, all", "from three clinics"])
    lines = [(line, (0, top, 1, top)) for top, line in enumerate(["Receipt", "Total paid:", "96.40", "Thanks"])]
    assert [box[1] for box in Page(1, "", ocr_lines=lines).boxes("paid: 96.40")] == [1, 2]


@pytest.mark.parametrize("rotation", [0, 90])
def test_the_marks_on_a_pdf_lie_over_the_passage_in_its_picture(api, rotation):
    with pdfium.PdfDocument(make_pdf(["A title", "\n\n\n\tWe enrolled 120 adults"])) as pdf:
        pdf[1].set_rotation(rotation)
        pdf.save(content := io.BytesIO())
    path = submit(api, {"a.pdf": content.getvalue()})
    view = api.get(f"{path}/document", params={"key": "a.pdf", "find": "we enrolled 120 adults"}).json()
    assert (view["page"], view["page_count"], view["found"], view["text"]) == (2, 2, "whole", None)
    picture = Image.open(io.BytesIO(api.get(f"{path}/document/picture", params={"key": "a.pdf", "page": 2}).content))
    ink = picture.convert("L").point(lambda grey: grey < 128).getbbox()
    assert view["boxes"] == [pytest.approx([a / b for a, b in zip(ink, picture.size * 2, strict=True)], abs=0.004)]
    assert api.get(f"{path}/document/picture", params={"key": "a.pdf", "page": 3}).status_code == 409


def test_a_scan_has_its_frames_as_pages_and_a_web_page_is_only_ever_text_or_a_download(api):
    white, black = (Image.new("L", (40, 60), grey) for grey in (255, 0))
    white.save(scan := io.BytesIO(), "TIFF", save_all=True, append_images=[black])
    html = b"<script>alert(1)</script><p>Size: <b>12</b>"
    path = submit(api, {"scan.tif": scan.getvalue(), 'in/"文".html': html, "bad.pdf": b"%PDF-1.4"})
    assert api.get(f"{path}/document", params={"key": "scan.tif"}).json()["page_count"] == 2
    second = api.get(f"{path}/document/picture", params={"key": "scan.tif", "page": 2})
    assert Image.open(io.BytesIO(second.content)).getpixel((0, 0)) == (0, 0, 0)
    key = {"key": 'in/"文".html'}
    assert api.get(f"{path}/document", params=key | {"find": "12"}).json()["text"] == ["Size: ", "12", ""]
    assert api.get(f"{path}/document/picture", params=key).status_code == 409
    saved = api.get(f"{path}/document/file", params=key)
    assert (saved.content, saved.headers["content-type"]) == (html, "application/octet-stream")
    assert saved.headers["content-disposition"] == "attachment; filename*=UTF-8''%22%E6%96%87%22.html"
    bad = api.get(f"{path}/document", params={"key": "bad.pdf"})
    assert (bad.status_code, bad.json()["detail"]) == (409, "the file is corrupt, or is not a PDF")


def test_only_the_tasks_own_documents_are_served(api, app, tmp_path):
    theirs = api.get(submit(api, {"a.txt": b"theirs"}, group="other") + "/items").json()["items"][0]["data"]["path"]
    for name in ("root/ours.txt", "root/notes.md", "outside.txt"):
        (tmp_path / name).write_text(name)
    (tmp_path / "root/link.txt").symlink_to(tmp_path / "outside.txt")
    refused = [theirs, str(tmp_path / "outside.txt"), "../outside.txt", "link.txt", "notes.md", "gone.txt"]
    task = app.submit("reader", [Item(place, {"path": place}) for place in ["ours.txt", *refused]])
    no_files = app.submit("echo", [Item("ours.txt", {"path": "ours.txt"})])
    assert api.get(f"/tasks/{task.id}/document/file", params={"key": "ours.txt"}).text == "root/ours.txt"
    for asked, key in [(no_files, "ours.txt"), (task, "no such key"), *((task, place) for place in refused)]:
        for route in ("", "/picture", "/file"):
            answer = api.get(f"/tasks/{asked.id}/document{route}", params={"key": key})
            assert (answer.status_code, str(tmp_path) in answer.text) == (404, False), (key, route)
    finished(app, task)
    stored = api.get(f"/tasks/{task.id}/document", params={"key": "gone.txt"}).json()
    assert (stored["text"], "FANOUT_DOCUMENTS_ROOT" in stored["note"]) == (["What was read"], True)


@pytest.mark.parametrize("stored_by", ["this release", "an earlier one"])
def test_answers_to_check_are_counted_until_they_are_corrected(api, app, url, stored_by):
    odd = 'a\\u "b" \0\ud800'
    results = [
        {"fields": {"a": 1, odd: 2, "c": 3}, "warnings": {"a": "hm", odd: "hm", "c": None, "no field": "hm"}},
        {"fields": {"a": 1}, "warnings": {}, "nested": {"warnings": {"a": "hm"}}},
        [{"fields": {"a": 1}, "warnings": {"a": "hm"}}],
        {"fields": ["a"], "warnings": {"a": "hm"}},
        "fail",
        {"fields": {"a": 1}, "warnings": {"a": "hm"}},
    ]
    task = finished(app, app.submit("echo", results))
    if stored_by == "an earlier one":
        query(url, "UPDATE fanout.item SET warned = '{}' RETURNING 1")

    def left():
        listed = api.get(f"/tasks/{task.id}/items", params={"to_check": True}).json()["items"]
        return *api.get(f"/tasks/{task.id}/to-check").json().values(), [item["key"] for item in listed]

    assert (task.status().succeeded, left()) == (5, (3, 2, ["0", "5"]))
    for key, values in [("0", {"a": None}), ("5", {"a": 1})]:
        task.correct(key, values)
    assert left() == (1, 1, ["0"])
    assert task.item("0").corrected_result["fields"] == {"a": None, odd: 2, "c": 3}
    task.uncorrect("5")
    task.redo(["0"])
    assert left() == (1, 1, ["5"])
    finished(app, task)
    assert left() == (2, 2, ["0", "5"])


def test_a_rerun_says_which_of_a_few_items_changed_and_known_answers_may_name_files_alone(api, app):
    def said(size):
        return {"fields": {"size": size}, "_columns": {"size": size, "size (check)": str(size)}, "text": str(size)}

    first = finished(app, app.submit("echo", [Item(f"papers/{n}.pdf", said(n)) for n in range(3)]))
    again = finished(app, first.rerun({"papers/1.pdf": said(10), "papers/2.pdf": said(20)}))
    [change] = api.get(f"/tasks/{again.id}/changes", params={"position": [0, 1, 9]}).json()["differences"]
    assert list(change.values())[:4] == ["papers/1.pdf", "size", 10, 1]
    whole = api.get(f"/tasks/{again.id}/compare", params={"other": first.id, "only_fields": True}).json()
    assert {name: score["same"] for name, score in whole["columns"].items()} == {"size": 1}
    known = again.compare([{"file": "0.pdf", "size": 0}, {"file": "1.pdf", "size": 1}], key_column="file")
    assert (known.columns["size"].same, [miss.key for miss in known.differences]) == (1, ["papers/1.pdf"])
    first.delete()
    assert api.get(f"/tasks/{again.id}/changes", params={"position": 1}).json() == {"differences": []}


def test_a_preview_adds_nothing_and_knows_a_file_without_its_folder(api, app):
    path = submit(api, {"p/a.txt": b"a", "p/b.txt": b"b", "p/c.txt": b"c", "q/c.txt": b"c"})
    body = {"upload": upload(api, {"p/a.txt": b"a", "b.txt": b"B", "c.txt": b"c"}), "changed": "replace"}

    def preview(**more):
        found = api.post(f"{path}/add?preview=true", json=body | more).json()
        return [found[kind]["keys"] for kind in ("new", "same", "changed")], found["namesakes"]

    assert preview() == ([["b.txt", "c.txt"], ["p/a.txt"], []], {"b.txt": "p/b.txt"})
    assert preview(by_name=True)[0] == [["c.txt"], ["p/a.txt"], ["p/b.txt"]]
    assert api.get(path).json()["total"] == 4
    added = api.post(f"{path}/add", json=body | {"by_name": True}).json()
    assert (added["changed"], added["total"]) == (2, 5)
    assert api.get(f"{path}/document/file", params={"key": "p/b.txt"}).content == b"B"
    assert api.post(f"{path}/add?preview=true", json={}).status_code == 422


def test_a_job_lays_out_its_own_workbook_and_no_other_export(api, app):
    @app.jobs["reader"].workbook
    def rows(export):
        yield "Files", {"name": None, "size": None}
        for item in export.items:
            yield "More", {"state": export.state}
            yield "Files", {"size": item.data["size"], "name": item.key}
        yield from (("Files", {"name": name}) for name in export.skipped)

    path = submit(api, {"=1+1.txt": b"abc", "b.doc": b"", ".hidden": b""})
    book = openpyxl.load_workbook(io.BytesIO(api.get(f"{path}/results?format=xlsx&state=pending").content))
    assert {sheet.title: list(sheet.values) for sheet in book} == {
        "Files": [("name", "size"), ("=1+1.txt", 3), ("b.doc", None)],
        "More": [("state",), ("pending",)],
    }
    assert book["Files"]["A2"].data_type == "s"
    assert api.get(f"{path}/results?format=csv").text.startswith("\ufeffkey,state,path,size")
    with pytest.raises(InvalidInput, match=r"must take the arguments \(export\)"):
        app.jobs["echo"].workbook(lambda: None)
