"""A table as CSV that a spreadsheet opens safely."""

import csv
import io
import re
from collections.abc import Iterator
from decimal import Decimal

from fanout_core.files import columns
from fanout_core.files.columns import Cell, Table
from fanout_core.files.layout import NOTE

# What a spreadsheet would evaluate; East Asian versions take the full-width signs too. A negative number is harmless.
_FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z)(\s*[-=+@＝＋－＠]|[\t\r])")


def _text(cell: Cell) -> str:
    if isinstance(cell, str):
        return "'" + cell if _FORMULA.match(cell) else cell
    return f"{cell:f}" if isinstance(cell, Decimal) else str(cell).lower()


def csv_lines(table: Table, warnings: list[str]) -> Iterator[bytes]:
    """Yield the file a row at a time, and add to `warnings`. They also stand in a last column of the first row."""
    warnings += table.warnings("whole in this file, but a spreadsheet will cut or split them")
    if table.row_count > columns.ROW_LIMIT:
        warnings.append(
            f"this file has all {table.row_count:,} rows, but a spreadsheet opens only {columns.ROW_LIMIT:,}; "
            "xlsx continues on further sheets"
        )
    header = [*table.header, NOTE] if warnings else table.header
    buffer = io.StringIO()
    writer = csv.writer(buffer)

    def line(cells: list[str]) -> bytes:
        buffer.seek(0)
        buffer.truncate()
        writer.writerow(cells)
        return buffer.getvalue().encode()

    # Without the byte-order mark, Excel reads the file in the system's legacy encoding.
    yield "\ufeff".encode() + line([_text(name) for name in header])
    for number, row in enumerate(table.rows()):
        cells = [""] * len(header)
        for place, cell in row.items():
            cells[place] = _text(cell)
        if warnings and number == 0:
            cells[-1] = ". ".join(warnings)
        yield line(cells)
