"""Rows of cells to objects: the rules that CSV, TSV and xlsx share."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from fanout_core.files import margins
from fanout_core.files.margins import Cells
from fanout_core.files.selection import Selection
from fanout_core.files.text import BadRow, Row, quoted

# The rows at each end of a table in which its layout shows, and the characters that are held for that.
_END_ROWS, _END_SIZE = 30, 2**20
# pandas and R write their index with no name.
_INDEX = "column 1"


def read_table(lines: Iterable[tuple[int, list[Any]]], rows: Selection, *, ragged: bool = False) -> Iterator[Row]:
    """Yield an object for each row below the header. With `ragged`, a row may stop before its last empty cells."""
    filled = _filled(lines, rows)
    start: list[Cells] = []
    size = 0
    for row in filled:
        start.append(row)
        if _is_enough(len(start), size := size + row.size):
            break
    if not start:
        cause = f"nothing is in --rows {rows}" if rows.ranges else "the file is empty; it needs a row of column names"
        raise BadRow(1, cause)
    header, *below = start[0 if rows.ranges else margins.find_header(start, ragged) :]
    columns = _columns(header, below)
    width = max(columns) + 1
    if below:
        _check_named(below[0], columns, header)
    margins.check_first(header, below, rows)

    for row in _items(chain(below, filled), header, rows) if len(columns) > 1 else chain(below, filled):
        line, cells, _ = row
        if len(cells) < width:
            if not ragged:
                raise BadRow(line, f"the row has {len(cells)} of the {width} cells that line {header.line} names")
            cells = cells + [""] * (width - len(cells))
        if len(cells) > len(columns):
            _check_named(row, columns, header)
        yield line, {name: cells[index] for index, name in columns.items()}


def _filled(lines: Iterable[tuple[int, list[Any]]], rows: Selection) -> Iterator[Cells]:
    apart = False
    for line, cells in lines:
        # Text of several lines keeps its spaces: there they are indentation, not a slip of the hand.
        cells = [cell.strip() if type(cell) is str and "\n" not in cell else cell for cell in cells]
        if cells.count("") == len(cells):
            apart = True
        elif not rows.ranges or line in rows:
            yield Cells(line, cells, apart)
            apart = False
        if rows.ranges and line >= rows.ranges[-1][1]:
            return


def _is_enough(count: int, size: int) -> bool:
    return count >= _END_ROWS or (count > 3 and size > _END_SIZE)


def _columns(header: Cells, below: list[Cells]) -> dict[int, str]:
    columns = {index: str(name) for index, name in enumerate(header.cells) if name != ""}
    if min(columns) == 1 and below and all(row.cells[0] != "" for row in below):
        columns = {0: _INDEX} | columns
    [(name, uses)] = Counter(columns.values()).most_common(1)
    if uses > 1:
        hint = f", or give --rows {below[0].line}- if the next row has the names" if below else ""
        raise BadRow(header.line, f"{uses} columns are named {quoted(name)}; name each column once{hint}")
    return columns


def _items(below: Iterable[Cells], header: Cells, rows: Selection) -> Iterator[Cells]:
    """Rows that might be totals or notes wait until an item follows them."""
    held: list[Cells] = []
    before, size = header, 0
    for row in below:
        if row.cells == header.cells:  # Exports that were joined, or a header for each printed page.
            continue
        if margins.is_below(row):
            held.append(row)
            if _is_enough(len(held), size := size + row.size):
                yield from held[:-1]
                before, held, size = held[-2], held[-1:], 0
        else:
            yield from held
            yield row
            before, held, size = row, [], 0
    yield from margins.last_items(held, before, header, rows)


def _check_named(row: Cells, columns: dict[int, str], header: Cells) -> None:
    for index, cell in enumerate(row.cells):
        if cell != "" and index not in columns:
            raise BadRow(
                row.line,
                f"{quoted(cell)} is in column {index + 1}, which has no name on line {header.line}; name the column, "
                f"quote a cell that holds the separator, or give --rows {row.line}- if the names are here",
            )
