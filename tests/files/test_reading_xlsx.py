import datetime
import io
import os
import sys

import openpyxl
import pytest
import xlsxwriter

from fanout_core.files import read_items, xlsx_input
from fanout_core.model.errors import FanoutError, InvalidInput


def workbook(formats=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell, number_format in (formats or {}).items():
            sheet[cell].number_format = number_format
    file = io.BytesIO()
    book.save(file)
    return file


def data(file, **options):
    return [item.data for item in read_items(file, name="a.xlsx", **options)]


@pytest.mark.parametrize(
    ("cell", "number_format", "expected"),
    [
        ("007", "@", "007"),
        (7, "000", "007"),
        (12.0, "0.0", 12),
        (0.1, "0%", 0.1),
        (False, "General", False),
        (None, "0.00", ""),
        (datetime.date(2024, 1, 2), "dd/mm/yyyy", "2024-01-02"),
        (datetime.datetime(2024, 1, 2), "yyyy-mm-dd hh:mm", "2024-01-02T00:00:00"),
        (datetime.datetime(2024, 1, 2, 3, 4), "yyyy-mm-dd", "2024-01-02T03:04:00"),
        (datetime.time(3, 4), "hh:mm", "03:04:00"),
        (datetime.timedelta(hours=25), "[h]:mm", "PT90000S"),
        ("a_x000D_\nb", "General", "a\nb"),
    ],
)
def test_cells_become_json_values(cell, number_format, expected):
    [row] = data(workbook({"B2": number_format}, Data=[["id", "value"], [1, cell]]))
    assert repr(row["value"]) == repr(expected)


def test_a_table_away_from_the_corner_keeps_its_row_numbers():
    file = workbook(Data=[[], [None, "id", 2024], [None, 5, "x"], [], [None, 6]])
    assert [(item.key, item.data, item.origin) for item in read_items(file, name="a.xlsx", key_column="id")] == [
        ("5", {"id": 5, "2024": "x"}, "a.xlsx, line 3"),
        ("6", {"id": 6, "2024": ""}, "a.xlsx, line 5"),
    ]


def merged(rows, *ranges):
    book = openpyxl.load_workbook(workbook(Data=rows))
    for cells in ranges:
        book.active.merge_cells(cells)
    book.save(file := io.BytesIO())
    return file


def test_a_merged_cell_is_on_all_its_rows_and_columns():
    rows = [["Trials"], ["study", "arm", "n"], ["Li", "drug", 7], [None, "none"], [None], ["Wu", "drug", 9]]
    assert data(merged(rows, "A1:C1", "A3:A5", "B4:C4")) == [
        {"study": "Li", "arm": "drug", "n": 7},
        {"study": "Li", "arm": "none", "n": "none"},
        {"study": "Wu", "arm": "drug", "n": 9},
    ]


def test_columns_that_are_merged_only_to_be_wider():
    assert data(merged([["a", None, "b"], ["x", None, 1]], "A1:B1", "A2:B2")) == [{"a": "x", "b": 1}]


def test_a_wide_title_over_one_column_of_text():
    with pytest.raises(InvalidInput, match="--rows 2- if they are here"):
        data(merged([["Screening"], ["title"], ["Bees"], ["Moths"]], "A1:F1"))


def test_a_header_of_two_rows():
    file = merged([["id", "Weight"], [None, "before", "after"], ["x", 1, 2]], "A1:A2", "B1:C1")
    with pytest.raises(InvalidInput, match="--rows 2-"):
        data(file)
    assert data(file, rows="2-") == [{"id": "x", "before": 1, "after": 2}]


def test_an_error_in_a_row_that_is_left_out():
    assert data(workbook(Data=[["#REF!"], ["a"], [1], ["#DIV/0!"]]), rows="2-3") == [{"a": 1}]


def test_choice_of_sheet():
    table, notes = [["a", "b"], [1, 2]], [["Notes"], ["none"]]
    assert data(workbook(Empty=[], Data=table, Notes=notes)) == [{"a": 1, "b": 2}]
    assert data(workbook(Notes=notes, Data=table), sheet="data") == [{"a": 1, "b": 2}]
    with pytest.raises(InvalidInput, match="give --sheet, one of 'Notes', 'Data'"):
        data(workbook(Notes=notes, Data=table))
    with pytest.raises(InvalidInput, match="no sheet is named 'x'"):
        data(workbook(Data=table), sheet="x")


def test_a_formula_gives_its_saved_value():
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as book:
        sheet = book.add_worksheet()
        sheet.write(0, 0, "n")
        sheet.write_formula(1, 0, "=1+2", None, 3)
    assert data(file) == [{"n": 3}]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["a"], [1], [], ["=A2"]], "line 4: cell A4 is a formula with no saved value"),
        ([["a"], ["#N/A"]], "line 2: cell A2 holds the error '#N/A'"),
        ([["Report"], [], ["a", "b"]], "line 3: .*--rows 3-"),
        ([], "the file is empty"),
    ],
)
def test_a_bad_row_is_named(rows, message):
    with pytest.raises(InvalidInput, match=message):
        data(workbook(Data=rows))


def test_a_damaged_workbook():
    for content in (b"", b"a,b\n", workbook(Data=[["a"]]).getvalue()[:-100]):
        with pytest.raises(InvalidInput, match=r"a\.xlsx: not a readable xlsx workbook"):
            data(io.BytesIO(content))


def test_a_workbook_that_unpacks_too_large(monkeypatch):
    monkeypatch.setattr(xlsx_input, "SHARED_LIMIT", 1000)
    with pytest.raises(InvalidInput, match="unpacks to more than"):
        data(workbook(Data=[["a"]]))


def test_a_workbook_through_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, workbook(Data=[["a"], [1]]).getvalue())
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        assert data(pipe) == [{"a": 1}]


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(FanoutError, match=r"fanout-core\[xlsx\]"):
        data(io.BytesIO())
