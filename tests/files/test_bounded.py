"""Parsing in a process of its own, and the workbooks that need it."""

import io
import os
import signal
import socket
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import openpyxl
import psutil
import pytest

from fanout_core import InvalidInput
from fanout_core.files import bounded, read_items
from tests.files import parsers
from tests.support.waiting import wait_until
from tests.watching.support import serving


def run(parser, *arguments, check=lambda: None):
    return list(bounded.stream(parser, *arguments, check=check))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def workbook_with(rows):
    """A workbook whose sheet has a heading and then this XML."""
    book, plain, content = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    book.active.append(["a"])
    book.save(plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"</sheetData>", rows + b"</sheetData>"))
    return content


def test_values_come_before_the_error_and_the_process_is_kept():
    [first], seen = run(parsers.pid), []
    with pytest.raises(KeyError, match="the end"):
        seen.extend(bounded.stream(parsers.count, 5, check=lambda: None))
    assert (seen, run(parsers.pid)) == ([0, 1, 2, 3, 4], [first])
    assert first != os.getpid()


def test_no_library_in_the_process_reports_to_its_maker():
    [pid] = run(parsers.pid)
    assert psutil.Process(pid).environ()["ORT_DISABLE_TELEMETRY"] == "1"


def test_memory_is_bounded_unless_the_parser_asks_for_more(monkeypatch):
    monkeypatch.setattr(bounded, "MEMORY", 100 * 2**20)
    assert run(parsers.hoard, 150, 400) == [150]
    with pytest.raises(InvalidInput, match="more than 100 MiB of memory"):
        run(parsers.hoard, 150)


def test_time_is_bounded_unless_the_parser_gets_further(monkeypatch):
    run(parsers.pid)
    monkeypatch.setattr(bounded, "SECONDS", 0.3)
    assert run(parsers.plod, 8) == ["done"]
    with pytest.raises(InvalidInput, match=r"no further in 0\.3 s"):
        run(parsers.spin)


def test_a_crash_is_the_files_fault_and_a_kill_is_not():
    with pytest.raises(InvalidInput, match=r"crashed its parser \(SIGSEGV\)"):
        run(parsers.die, signal.SIGSEGV)
    with pytest.raises(ChildProcessError, match="status -9"):
        run(parsers.die, signal.SIGKILL)


def test_the_work_ends_when_the_caller_gives_up(tmp_path):
    def check():
        if note.exists() and note.read_text():
            raise TimeoutError

    with pytest.raises(TimeoutError):
        run(parsers.spin, note := tmp_path / "pid", check=check)
    assert is_gone(int(note.read_text()))


def test_the_work_ends_when_the_caller_is_killed(tmp_path):
    note = tmp_path / "pid"
    code = f"from tests.files.parsers import bounded, spin; list(bounded.stream(spin, {str(note)!r}, check=int))"
    with subprocess.Popen([sys.executable, "-c", code]) as caller:
        try:
            wait_until(lambda: note.exists() and note.read_text())
        finally:
            caller.kill()
    wait_until(lambda: is_gone(int(note.read_text())))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is a process for each core")
def test_files_are_parsed_side_by_side(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda names: run(parsers.meet, tmp_path, *names), ["ab", "ba"])) == [["a"], ["b"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "unit", "times", "end", "reason"),
    [
        (b'<row r="2000000000">', b"<c><v>1</v></c>", 1, b"</row>", "a row beyond 1,048,576"),
        (b'<row><c t="inlineStr"><is><t>', b"a", 2**22, b"</t></is></c></row>", "line 2: .*limit of 4,194,304"),
        (b"<row>", b"<c/>", 2**22, b"</row>", "more than 100 MiB of memory"),
    ],
    ids=["far row", "large cell", "wide row"],
)
def test_a_small_workbook_that_unpacks_out_of_bounds_is_refused(monkeypatch, start, unit, times, end, reason):
    monkeypatch.setattr(bounded, "MEMORY", 100 * 2**20)
    with pytest.raises(InvalidInput, match=reason):
        list(read_items(workbook_with(start + unit * times + end), name="a.xlsx"))


@pytest.mark.parametrize("route", ["/tasks/upload", "/tasks/preview", "/tasks/1/add/upload"])
def test_the_work_ends_when_the_client_leaves(app, tmp_path, monkeypatch, route):
    note, stream = tmp_path / "pid", bounded.stream
    monkeypatch.setattr(bounded, "SECONDS", 1000)
    monkeypatch.setattr(bounded, "stream", lambda *_, check: stream(parsers.spin, note, check=check))
    app.job("work")(lambda item, ctx: None).submit([1])
    with serving(app) as api:
        fields = {"job": "work"} if route == "/tasks/upload" else {}
        request = httpx.Request(
            "POST", api.base_url.join(route), data=fields, files={"file": ("a.xlsx", workbook_with(b""))}
        )
        head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
        with socket.create_connection((api.base_url.host, api.base_url.port)) as client:
            client.sendall(f"POST {route} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
            wait_until(lambda: note.exists() and note.read_text())
        wait_until(lambda: is_gone(int(note.read_text())))
