"""Tables as a workbook, written a row at a time."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from datetime import date
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from fanout_core.files import columns
from fanout_core.files.columns import CELL_LIMIT, Cell, Table, too_long
from fanout_core.files.sheets import Rows, Sheet, gather

# A spreadsheet keeps 15 digits of a number, so a longer integer is written as text.
EXACT_BELOW = 10**15
# Bytes of the finished workbook handed on at a time: few calls, little memory.
READ_SIZE = 256 * 1024
# Characters. Longer text than a column's width is wrapped, unless its row would then fill the screen.
_WIDEST, _MOST_WRAPPED = 45, 600


def xlsx_chunks(table: Table, warnings: list[str]) -> Iterator[bytes]:
    """Build the workbook on disk, yield its bytes, and add to `warnings`. They also stand on a sheet of their own."""
    warnings += table.warnings("cut and marked here, and whole in JSON Lines or CSV")
    if table.row_count > columns.ROW_LIMIT:
        warnings.append(
            f"a sheet holds {columns.ROW_LIMIT:,} of the {table.row_count:,} rows; the rest start on 'Results 2'"
        )
    yield from _workbook({"Results": table}, warnings)


def laid_out_chunks(rows: Rows, warnings: list[str]) -> Iterator[bytes]:
    """The same for the rows of a job's `workbook` function."""
    with ExitStack() as spools:
        yield from _workbook(gather(rows, spools, warnings), warnings)


def _workbook(tables: Mapping[str, Table | Sheet], warnings: list[str]) -> Iterator[bytes]:
    with tempfile.TemporaryDirectory(prefix="fanout-") as folder:
        path = Path(folder, "results.xlsx")
        _build(tables, warnings, path)
        with path.open("rb") as file:
            while chunk := file.read(READ_SIZE):
                yield chunk


def _build(tables: Mapping[str, Table | Sheet], warnings: list[str], path: Path) -> None:
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    options = {"constant_memory": True, "tmpdir": path.parent, "use_zip64": True, "default_date_format": "yyyy-mm-dd"}
    book = Workbook(path, options)
    for name, table in tables.items():
        _add_sheets(book, name, table)
    if warnings:
        sheet = book.add_worksheet("Warnings")
        sheet.set_tab_color("red")
        for number, warning in enumerate(warnings):
            _write_text(sheet, number, 0, warning)
    try:
        book.close()
    except FileCreateError as error:
        raise error.args[0] from None  # The OSError that it wraps.


def _add_sheets(book: Any, title: str, table: Table | Sheet) -> None:
    bold = book.add_format({"bold": True})
    wrapped = book.add_format({"text_wrap": True})
    all_digits = book.add_format({"num_format": "0"})  # The general format shows 12 digits as 1.2E+11.
    rows = table.rows()
    for index, start in enumerate(range(0, max(table.row_count, 1), columns.ROW_LIMIT)):
        sheet = book.add_worksheet(f"{title} {index + 1}" if index else title)
        if isinstance(table, Sheet):
            sheet.freeze_panes(1, 1)
            for place, (name, length) in enumerate(zip(table.header, table.lengths, strict=True)):
                width = min(max(len(name) + 4, length + 2), _WIDEST)
                sheet.set_column(place, place, width, wrapped if width < length <= _MOST_WRAPPED else None)
        else:
            sheet.freeze_panes(1, 0)
            sheet.set_column(0, len(table.header) - 1, 18)
        sheet.set_row(0, None, bold)
        for place, name in enumerate(table.header):
            _write_text(sheet, 0, place, name)
        sheet.autofilter(0, 0, min(table.row_count - start, columns.ROW_LIMIT), len(table.header) - 1)
        for number, row in enumerate(islice(rows, columns.ROW_LIMIT), 1):
            for place, cell in row.items():
                _write(sheet, number, place, cell, all_digits)


def _write(sheet: Any, row: int, column: int, cell: Cell, all_digits: Any) -> None:
    if isinstance(cell, bool):
        sheet.write_boolean(row, column, cell)
    elif isinstance(cell, float | Decimal):
        sheet.write_number(row, column, float(cell))
    elif isinstance(cell, date):
        sheet.write_datetime(row, column, cell)
    elif isinstance(cell, int) and abs(cell) < EXACT_BELOW:
        sheet.write_number(row, column, cell, all_digits)
    else:
        _write_text(sheet, row, column, str(cell))


def _write_text(sheet: Any, row: int, column: int, text: str) -> None:
    if too_long(text):
        mark = f" [cut: {len(text):,} characters in all]"
        text = text.encode("utf-16-le")[: 2 * (CELL_LIMIT - len(mark))].decode("utf-16-le", "ignore") + mark
    if text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter takes such a string for its own markup and writes it unescaped. In fragments it stays text.
        sheet.write_rich_string(row, column, "<", "r", text[2:])
    else:
        sheet.write_string(row, column, text)
