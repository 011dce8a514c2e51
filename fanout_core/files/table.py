"""Rows of cells to objects: the rules that CSV, TSV and xlsx share."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from fanout_core.files.text import BadRow, Row, quoted

_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|合计|总计|合計|總計)[:：]?", re.IGNORECASE)
_UNIT = re.compile(r"[$€£¥%]|°[CF]|\([^\d()]{1,6}\)")
_AMOUNT = re.compile(r"[-+$€£¥]*\d[\d.,\s]*[%€]?")


def read_table(rows: Iterable[tuple[int, list[Any]]], *, ragged: bool = False) -> Iterator[Row]:
    """Yield an object for each row below the header. With `ragged`, a row may stop before its last empty cells."""
    filled = _filled(rows)
    header_line, header = next(filled, (1, []))
    if not header:
        raise BadRow(1, "the file is empty; it needs a row of column names")
    columns = {index: str(name) for index, name in enumerate(header) if name != ""}
    [(name, uses)] = Counter(columns.values()).most_common(1)
    if uses > 1:
        raise BadRow(header_line, f"{uses} columns are named {quoted(name)}; the first row must name each column once")
    width = max(columns) + 1

    line = header_line
    cells: list[Any] = []
    for position, (line, cells) in enumerate(filled):
        if position == 0 and _is_units(cells):
            raise BadRow(line, "the first row looks like units; delete it, or move it down if it is an item")
        if len(cells) < width:
            if not ragged:
                raise BadRow(line, f"the row has {len(cells)} of the {width} cells that line {header_line} names")
            cells += [""] * (width - len(cells))
        if len(cells) > len(columns):
            _check_named(line, cells, columns, header_line)
        yield line, {name: cells[index] for index, name in columns.items()}
    if _is_total(cells):
        raise BadRow(line, "the last row looks like totals; delete it, or move it up if it is an item")


def _filled(rows: Iterable[tuple[int, list[Any]]]) -> Iterator[tuple[int, list[Any]]]:
    for line, cells in rows:
        # Text of several lines keeps its spaces: there they are indentation, not a slip of the hand.
        cells = [cell.strip() if isinstance(cell, str) and "\n" not in cell else cell for cell in cells]
        if cells.count("") < len(cells):
            yield line, cells


def _check_named(line: int, cells: list[Any], columns: dict[int, str], header_line: int) -> None:
    for index, cell in enumerate(cells):
        if cell != "" and index not in columns:
            raise BadRow(
                line,
                f"{quoted(cell)} is in column {index + 1}, which has no name on line {header_line}; "
                "name the column, delete any title above the names, or quote a cell that holds the separator",
            )


def _is_units(cells: list[Any]) -> bool:
    return len(cells) > 1 and all(cell == "" or _UNIT.fullmatch(str(cell)) for cell in cells)


def _is_total(cells: list[Any]) -> bool:
    words = [str(cell) for cell in cells if cell != ""]
    return len(words) > 1 and bool(_TOTAL.fullmatch(words[0])) and all(_AMOUNT.fullmatch(word) for word in words[1:])
