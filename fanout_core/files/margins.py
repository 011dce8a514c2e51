"""What people put around a table: titles above it, units under its header, and totals and notes below it.

A row is left out only when two signs agree that it is no item. With one sign the user is asked, since a wrong guess
either loses an item or pays for nonsense.
"""

import re
from typing import Any, NamedTuple

from fanout_core.files.selection import Selection
from fanout_core.files.text import BadRow

_TOTAL = re.compile(
    r"((grand |sub)?totals?( général)?|totale|totaal|sum|summe|gesamt(summe|ergebnis)?|итого|合计|总计|合計|總計|합계)"
    r"( \(.*\))?[:：]?",
    re.IGNORECASE,
)
_NOTE = re.compile(
    r"[*†‡#©※]|(notes?|sources?|abbreviations?|legend|quelle|fuente|注|备注|(数据|资料)?来源)\s*[:：.]"
    r"|(exported|generated|downloaded|printed) (on|at|by|from) |\(\d+ rows?( affected)?\)",
    re.IGNORECASE,
)
_UNIT = re.compile(r"[-$€£¥%]|°[CF]|\([^\d()]{1,6}\)|\[[^\d\[\]]{1,6}\]")
_AMOUNT = re.compile(r"[-+$€£¥]*\d[\d.,\s/:-]*[%€]?")
_NO_AMOUNT = re.compile(
    r"[-–—?.]*|#.*|n[./]?[adr]\.?|nan|-?inf(inity)?|null|none|unknown|unclear|missing|tbd|not .*|.*\b\d.*",
    re.IGNORECASE,
)
_USUAL_NAME = re.compile(
    r"([a-z]+[ _.-])?(id|key|name|title|author|abstract|text|description|question|answer|prompt|label|category|type|"
    r"status|comment|note|url|link|path|file|filename|doi|pmid|pmcid|journal|email|address|city|country)s?"
    r"|编号|名称|姓名|标题|作者|摘要|内容|问题|答案|类别|备注|链接",
    re.IGNORECASE,
)


class Cells(NamedTuple):
    """A row that is not empty, and whether an empty one comes before it."""

    line: int
    cells: list[Any]
    apart: bool = False

    @property
    def values(self) -> list[Any]:
        return [cell for cell in self.cells if cell != ""]

    @property
    def size(self) -> int:
        return sum(len(cell) for cell in self.cells if isinstance(cell, str))

    def at(self, index: int) -> Any:
        return self.cells[index] if index < len(self.cells) else ""


def _is_amount(cell: Any) -> bool:
    return not isinstance(cell, str) or _AMOUNT.fullmatch(cell) is not None


def _could_name(row: Cells) -> bool:
    values = row.values
    words = [value for value in values if not re.fullmatch(r"(19|20)\d\d", str(value))]  # Years name columns too.
    return len(set(values)) == len(values) > 1 and values[0] in words and not any(map(_is_amount, words))


def _over_amounts(row: Cells, below: list[Cells]) -> list[Any]:
    """The row's cells in the columns that hold only numbers or dates below it."""
    columns = ([cell for other in below if (cell := other.at(index)) != ""] for index in range(len(row.cells)))
    return [cell for cell, column in zip(row.cells, columns, strict=True) if column and all(map(_is_amount, column))]


def _is_word(cell: Any) -> bool:
    return isinstance(cell, str) and not _NO_AMOUNT.fullmatch(cell)


def heads(row: Cells, below: list[Cells]) -> bool:
    """Whether the row has words where those below have numbers, which is the surest sign of a header."""
    above = _over_amounts(row, below)
    return bool(above) and _could_name(row) and all(map(_is_word, above))


def find_header(start: list[Cells], ragged: bool) -> int:
    """The place of the header among a table's first rows."""
    place = _below_title(start, ragged)
    header, *below = start[place:]
    if row := _set_off_header(header, below) or _row_of_usual_names(header, below):
        every = f"{header.line},{row.line}-" if row is below[0] else f"{header.line}-"
        raise BadRow(
            row.line,
            f"the column names may be here or on line {header.line}; "
            f"give --rows {row.line}- if they are here, or --rows {every} if this is an item",
        )
    return place


def _below_title(start: list[Cells], ragged: bool) -> int:
    """The place of the first row that is not plainly a title."""
    widths = [len(row.values) for row in start]
    place = widths.index(max(widths))
    above, row, below = start[:place], start[place], start[place + 1 :]
    if above and _could_name(row):
        narrow = max(widths[:place])
        wider_below = 2 * sum(width > narrow for width in widths[place + 1 :]) >= len(below)
        is_table = len(above) > 2 and heads(above[0], above[1:])
        set_off = row.apart and bool(below) and not below[0].apart
        # In a text file, a line with no separator may be the header of one column whose values have commas.
        spans = widths[place] > 2 and (ragged or len(start[0].cells) > 1)
        is_title = narrow == 1 and (spans or heads(row, below))
        if wider_below and not is_table and (is_title or (set_off and narrow <= 2)):
            return place
    return 0


def _set_off_header(header: Cells, below: list[Cells]) -> Cells | None:
    """The row after the first empty one, if a table may start there."""
    place = next((place for place, row in enumerate(below) if row.apart), len(below))
    if place + 1 >= len(below) or below[place + 1].apart:
        return None
    row, *rest = below[place:]
    width = max(len(each.values) for each in (row, *rest))
    could_name = _could_name(row) or (len(header.values) == width == 1 and not _is_amount(row.values[0]))
    # A title takes a line or two. Above one column, the second is as likely an item.
    near_top = place < min(width, 2)
    return row if heads(row, rest) or (near_top and could_name and len(row.values) == width) else None


def _row_of_usual_names(header: Cells, below: list[Cells]) -> Cells | None:
    """In a table of text, only its words tell a header from a title that is as wide."""

    def count(row: Cells) -> int:
        return len({str(value).lower() for value in row.values if _USUAL_NAME.fullmatch(str(value))})

    needed = 1 if all(len(row.values) == 1 for row in (header, *below)) else 2
    if count(header) >= needed:
        return None
    return next((row for row in below[: 1 if needed == 1 else 5] if count(row) >= needed), None)


def check_first(header: Cells, below: list[Cells], rows: Selection) -> None:
    """Ask about a first row that may be more of the header."""
    if not below or len(header.values) < 2 or rows.names(below[0].line):
        return
    row, rest = below[0], [other for other in below[1:] if not is_below(other)]
    above = [cell for cell in _over_amounts(row, rest) if cell != ""]
    units = all(_UNIT.fullmatch(str(cell)) for cell in row.values)
    only_words = len(above) == len(row.values) and any(map(_is_word, above)) and not any(map(_is_amount, above))
    if row.cells != header.cells and (units or only_words or (len(rest) > 1 and heads(row, rest))):
        after = rows.between(below[1].line if len(below) > 1 else row.line + 1)
        raise BadRow(
            row.line,
            f"this row looks like units or more column names; give --rows {header.line},{after} to leave it out, "
            f"or --rows {header.line},{rows.between(row.line)} if it is an item",
        )


def _is_total(values: list[Any]) -> bool:
    return len(values) > 1 and bool(_TOTAL.fullmatch(str(values[0]))) and all(map(_is_amount, values[1:]))


def is_below(row: Cells) -> bool:
    """Whether the row might be a total or a note, should no item follow it."""
    values = row.values if "" in row.cells else row.cells
    return len(values) == 1 or _is_total(values)


def last_items(last: list[Cells], before: Cells, header: Cells, rows: Selection) -> list[Cells]:
    """The items among the rows that end a table, all of which pass `is_below`. `before` is the row above them."""
    if not last or rows.names(last[-1].line):
        return last
    for place, row in enumerate(last):
        text = str(row.values[0])
        is_text = len(row.values) == 1 and row.cells.index(row.values[0]) <= header.cells.index(header.values[0])
        marked = is_text and _NOTE.match(text) is not None
        set_off = is_text and row.apart and not before.apart
        if marked and set_off:
            return last[:place]
        if marked or (set_off and " " in text) or _is_total(row.values):
            start = rows.between(header.line, row.line - 1)
            raise BadRow(
                row.line,
                f"this row looks like {'a note' if is_text else 'totals'}; give --rows {start} to stop before it, "
                f"or --rows {rows.between(header.line, last[-1].line)} if it is an item",
            )
        before = row
    return last
