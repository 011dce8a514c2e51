import csv
import io
import json
import os
import sys
import tracemalloc
from pathlib import Path

import openpyxl
import pytest

from fanout_core.files import check_writable, columns, stream_results, write_results
from fanout_core.model.errors import FanoutError, InvalidInput
from fanout_core.model.values import ItemRecord

both_tables = pytest.mark.parametrize("format", ["csv", "xlsx"])
all_formats = pytest.mark.parametrize("format", ["jsonl", "csv", "xlsx"])


def record(result=None, key="k", data=None, error=None):
    state = "failed" if error else "succeeded"
    return ItemRecord(key=key, data=data, state=state, result=result, error=error, attempts=1, position=0)


def download(format, *records):
    return b"".join(stream_results(lambda: records, format))


def book(*records):
    return openpyxl.load_workbook(io.BytesIO(download("xlsx", *records)))


def table(format, *records):
    if format == "csv":
        return list(csv.reader(io.StringIO(download("csv", *records).decode("utf-8-sig"), newline="")))
    return [["" if cell is None else str(cell) for cell in row] for row in book(*records)["Results"].values]


def first_row(format, *records):
    header, row, *_ = table(format, *records)
    assert len(set(header)) == len(header)
    return dict(zip(header, row, strict=True))


def test_json_lines_keep_every_value():
    records = [record({"text": "中文\0\ud800\n", "n": 10**30}), record(error="=1")]
    lines = download("jsonl", *records).decode().splitlines()
    assert [json.loads(line) for line in lines] == [one.as_dict() for one in records]


@both_tables
def test_columns_are_those_of_all_rows(format):
    assert table(
        format,
        record({"pages": 2}, "a", {"path": "中文.pdf"}),
        record(None, "b", "b.pdf", error="corrupt"),
        record({"tags": ["x"], "pages": -1.5}, "c"),
        record("plain", "d"),
    ) == [
        ["key", "state", "path", "data", "pages", "tags", "result", "error", "attempts"],
        ["a", "succeeded", "中文.pdf", "", "2", "", "", "", "1"],
        ["b", "failed", "", "b.pdf", "", "", "", "corrupt", "1"],
        ["c", "succeeded", "", "", "-1.5", '["x"]', "", "", "1"],
        ["d", "succeeded", "", "", "", "", "plain", "", "1"],
    ]


@both_tables
def test_no_results_is_a_header(format):
    assert table(format) == [["key", "state", "error", "attempts"]]


@both_tables
def test_fields_of_the_same_name_all_survive(format):
    result = {"state": "Ohio", "result.state": "again", "title": "new", "": "blank"}
    assert first_row(format, record(result, data={"key": "mine", "title": "old"})) == {
        "key": "k",
        "state": "succeeded",
        "data.key": "mine",
        "data.title": "old",
        "result.state": "Ohio",
        "result.result.state": "again",
        "title": "new",
        "result.": "blank",
        "error": "",
        "attempts": "1",
    }


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\t1", "\n=1", "＝1"])
def test_no_csv_cell_is_a_formula(text):
    header, row = table("csv", record({text: text}, key=text, error=text))
    assert [header[2], row[0], row[2], row[3]] == ["'" + text] * 4


@pytest.mark.parametrize("text", ["=1+1", "{=A1}", "007", "<script>", "mailto:a", "<r>a & <b</r>", "<r></r>", " a\nb "])
def test_text_stays_text_in_a_workbook(text):
    sheet = book(record({text: text}, key=text, error=text))["Results"]
    assert [(sheet[at].value, sheet[at].data_type) for at in ("C1", "A2", "C2", "D2")] == [(text, "s")] * 4


def test_csv_tells_excel_its_encoding():
    assert download("csv").startswith(b"\xef\xbb\xbfkey,")


@both_tables
def test_unwritable_characters_are_spelled_out(format):
    row = first_row(format, record({"a\0": "\0\x1b\ud800\uffff😀"}))
    assert row["a\\u0000"] == "\\u0000\\u001b\\ud800\\uffff😀"


@both_tables
def test_integers_keep_their_digits(format):
    for number in (10**15 - 1, 2**53 + 1, -(10**400)):
        assert first_row(format, record(number))["result"] == str(number)


@pytest.mark.parametrize("text", ["x" * 32_768, "😀" * 16_384], ids=["letters", "pairs"])
def test_a_long_value_is_reported(text, tmp_path):
    for name in ("a.csv", "a.xlsx"):
        [warning] = write_results(lambda: [record(text, key="long")], tmp_path / name)
        assert "32,767" in warning
        assert "'long'" in warning
        assert write_results(lambda: [record(text[:-1])], tmp_path / name) == []
    row = first_row("csv", record(text))
    assert row["result"] == text
    assert "32,767" in row["export_note"]
    saved = book(record(text))
    assert saved["Results"]["C2"].value.endswith(f"{text[0]} [cut: {len(text):,} characters in all]")
    assert len(saved["Results"]["C2"].value.encode("utf-16-le")) <= 2 * 32_767
    assert "32,767" in saved["Warnings"]["A1"].value


def test_rows_past_a_sheet_are_kept_and_reported(monkeypatch):
    monkeypatch.setattr(columns, "ROW_LIMIT", 2)
    records = [record(key=key) for key in "abc"]
    saved = book(*records)
    assert [[row[0] for row in sheet.values] for sheet in saved.worksheets[:2]] == [["key", "a", "b"], ["key", "c"]]
    assert "Results 2" in saved["Warnings"]["A1"].value
    assert "all 3 rows" in first_row("csv", *records)["export_note"]
    assert book(*records[:2]).sheetnames == ["Results"]


@pytest.mark.slow
@both_tables
def test_fields_past_a_sheet_are_kept_as_json(format):
    result = {f"f{number}": number for number in range(16_500)} | {"n" * 300: 1}
    row = first_row(format, record(result))
    assert len(row) <= 16_384
    in_columns = {name: int(value) for name, value in row.items() if name in result}
    assert in_columns | json.loads(row["other_fields"])["result"] == result


@all_formats
def test_a_failure_leaves_the_old_file(format, tmp_path):
    def failing():
        yield record("x" * 100_000)
        raise KeyboardInterrupt

    path = tmp_path / f"a.{format}"
    path.write_text("good")
    with pytest.raises(KeyboardInterrupt):
        write_results(failing, path)
    assert path.read_text() == "good"
    assert list(tmp_path.iterdir()) == [path]


def test_replacing_keeps_the_link_and_the_mode(tmp_path):
    target, link = tmp_path / "target", tmp_path / "a.CSV"
    target.touch(0o600)
    link.symlink_to(target)
    write_results(lambda: [record()], link)
    assert target.read_bytes() == download("csv", record())
    assert target.stat().st_mode & 0o777 == 0o600


def test_standard_output_is_added_to(capfd):
    os.write(1, b"before\n")
    write_results(lambda: [record()], Path("/dev/stdout"))
    assert capfd.readouterr().out == "before\n" + download("jsonl", record()).decode()


def test_a_named_pipe(tmp_path):
    path = tmp_path / "a.xlsx"
    os.mkfifo(path)
    check_writable(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write_results(lambda: [record()], path)
        assert openpyxl.load_workbook(io.BytesIO(pipe.read())).active["A2"].value == "k"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
def test_a_full_disk():
    with pytest.raises(FanoutError, match="No space left"):
        write_results(lambda: [record()], Path("/dev/full"))


def test_a_bad_destination_is_refused_early(tmp_path, monkeypatch):
    check_writable(tmp_path / "a.csv")
    assert list(tmp_path.iterdir()) == []
    for path, cause in [(tmp_path, "is a folder"), (tmp_path / "b/a", "no folder"), (tmp_path / ("a" * 300), "long")]:
        with pytest.raises(InvalidInput, match=cause):
            check_writable(path)
    with pytest.raises(InvalidInput, match="unknown format"):
        stream_results(list, "pdf")
    monkeypatch.setitem(sys.modules, "xlsxwriter", None)
    with pytest.raises(FanoutError, match=r"fanout-core\[xlsx\]"):
        check_writable(tmp_path / "a.xlsx")


@pytest.mark.slow
@all_formats
def test_rows_are_not_held_in_memory(format, tmp_path):
    download(format)  # Imports the library, which is not what is measured.
    tracemalloc.start()
    try:
        write_results(lambda: (record(f"{n:10000}") for n in range(1000)), tmp_path / f"a.{format}")
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()
