"""`ctx.read_document` in a job of one's own."""

import asyncio
import hashlib
from dataclasses import asdict
from pathlib import Path

import pytest

from fanout_core import Fanout, PermanentError
from fanout_core.documents import reading
from fanout_core.files import bounded
from fanout_core.supervisor.inline import inline_worker
from fanout_core.testing import call_handler
from fanout_workers.samples import make_pdf
from tests.files import parsers
from tests.files.test_bounded import is_gone
from tests.support.waiting import wait_until

mine = Fanout()


@mine.job("pages")
def pages(item, ctx):
    return [(page.number, page.text) for page in ctx.read_document(item).pages]


@mine.job("by_path")
async def by_path(item, ctx):
    document = await ctx.aread_document(Path(item.data))
    return [(page.number, page.text) for page in document.pages]


@pytest.mark.parametrize("job", [pages, by_path])
def test_a_job_gets_the_text_by_page_and_over_http_only_what_it_may_read(job, tmp_path, monkeypatch):
    (tmp_path / "root").mkdir()
    for name in ("root/a.pdf", "secret.pdf"):
        (tmp_path / name).write_bytes(make_pdf(["One", "Two"]))
    assert call_handler(job, str(tmp_path / "secret.pdf")).result == [[1, "One"], [2, "Two"]]
    with pytest.raises(PermanentError, match="over HTTP reads only under FANOUT_DOCUMENTS_ROOT"):
        call_handler(job, str(tmp_path / "secret.pdf"), remote=True)
    monkeypatch.setenv("FANOUT_DOCUMENTS_ROOT", str(tmp_path / "root"))
    assert call_handler(job, "a.pdf", remote=True).result == [[1, "One"], [2, "Two"]]
    for outside in ("../secret.pdf", str(tmp_path / "secret.pdf")):
        with pytest.raises(PermanentError, match="leads outside FANOUT_DOCUMENTS_ROOT"):
            call_handler(job, outside, remote=True)


def test_a_text_is_cached_by_its_content_and_one_from_the_earlier_reader_is_not_used(app, tmp_path, monkeypatch):
    calls, read = [], reading.read
    monkeypatch.setattr(reading, "read", lambda *given, **options: calls.append(given) or read(*given, **options))
    for name in ("a.html", "copy.html"):
        (tmp_path / name).write_bytes(content := b"10<span style='vertical-align:super'>6</span>")
    (tmp_path / "long.txt").write_text("文" * 800_000)

    @app.job("read")
    def job(item, ctx):
        if item.data is None:
            key = [hashlib.sha256(content).hexdigest(), ".html", None]
            return ctx.step("parse", lambda: {"pages": 1, "text": "106", "truncated": False}, key=key, cache=600)
        document = ctx.read_document(tmp_path / item.data, cache=600)
        return asdict(document) | {"pages": [document.text[:4], len(document.text)]}

    with inline_worker(app):
        tasks = [
            task
            for name in (None, "a.html", "copy.html", "long.txt", "long.txt")
            if (task := job.submit([name])).wait(60)
        ]
    results = [next(task.items()).result["pages"] for task in tasks]
    assert results == [1, ["10^6", 4], ["10^6", 4], ["文文文文", 800_000], ["文文文文", 800_000]]
    assert [path.name for path, _ in calls] == ["a.html", "long.txt", "long.txt"]  # That one is too long for the cache.


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("ending", ["timeout", "cancel"])
def test_the_parser_ends_with_its_run(app, tmp_path, monkeypatch, is_async, ending):
    note, stream = tmp_path / "pid", bounded.stream
    list(stream(parsers.pid, check=int))
    monkeypatch.setattr(bounded, "stream", lambda *_, check: stream(parsers.spin, note, check=check))
    (path := tmp_path / "a.txt").write_text("Words")

    async def read_async(item, ctx):
        await ctx.aread_document(path)

    handler = read_async if is_async else lambda item, ctx: ctx.read_document(path)
    job = app.job("read", retries=0, timeout=1 if ending == "timeout" else 60)(handler)
    with inline_worker(app):
        task = job.submit([1])
        wait_until(lambda: note.exists() and note.read_text())
        if ending == "cancel":
            task.cancel()
        task.wait(60)
        wait_until(lambda: is_gone(int(note.read_text())))
    [item] = task.items()
    assert (item.state, "timed out" in (item.error or "")) == (
        ("failed", True) if ending == "timeout" else ("cancelled", False)
    )


def test_the_parser_ends_when_its_caller_stops_waiting(tmp_path, monkeypatch):
    note, stream = tmp_path / "pid", bounded.stream
    monkeypatch.setattr(bounded, "stream", lambda *_, check: stream(parsers.spin, note, check=check))
    (path := tmp_path / "a.txt").write_text("Words")

    @Fanout().job("impatient")
    async def impatient(item, ctx):
        reader = asyncio.create_task(ctx.aread_document(path))
        await asyncio.to_thread(wait_until, lambda: note.exists() and note.read_text())
        reader.cancel()
        await asyncio.to_thread(wait_until, lambda: is_gone(int(note.read_text())))
        return reader.cancelled()

    assert call_handler(impatient, 1).result is True
