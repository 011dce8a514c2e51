"""CSV and TSV, with whichever separator the spreadsheet's locale chose."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, dropwhile

from fanout_core.files.selection import Selection
from fanout_core.files.table import read_table
from fanout_core.files.text import ROW_LIMIT, TOO_LARGE, BadRow, Line, Row, sampled, whole_lines

SEPARATORS = ",;\t|"
SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?\s*', re.IGNORECASE)
# The header of Web of Science's tab-delimited export, in which a quote is always just a quote.
WEB_OF_SCIENCE = re.compile(r"PT(\t[A-Z][A-Z0-9]){3,}\s")


def _reader(lines: Iterator[str], separator: str, *, strict: bool = False, quotes: bool = True) -> Iterator[list[str]]:
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    return csv.reader(
        lines, delimiter=separator, skipinitialspace=True, strict=strict, quotechar='"' if quotes else None
    )


def split(sample: list[Line], separator: str) -> list[list[str]]:
    """The cells of the sample's rows that have any."""
    rows: list[list[str]] = []
    with suppress(csv.Error):  # The full reading reports it, with its line.
        for cells in _reader((line for _, line in sample), separator):
            if "".join(cells).strip():
                rows.append([cell.strip() for cell in cells])
    return rows


def _fit(sample: list[Line], separator: str) -> tuple[int, int, bool, int]:
    """How many rows the separator splits, how many alike, whether the first is among those, and their width."""
    widths = [len(cells) for cells in split(sample, separator)]
    for width, count in Counter(width for width in widths if width > 1).most_common(1):
        if widths[0] > 1 or (count > 1 and 2 * count >= len(widths)):
            return len(widths) - widths.count(1), count, width == widths[0], width
    return 0, 0, False, 1


def _choose_separator(sample: list[Line], tabs: bool) -> str:
    fits = {separator: _fit(sample, separator) for separator in SEPARATORS}
    best = max(fits, key=fits.__getitem__)
    if tabs and (fits["\t"][0] or fits[best][1] < max(2, len(split(sample, best)))):
        return "\t"
    return best


def _cells(lines: Iterator[Line], separator: str, quotes: bool = True) -> Iterator[tuple[int, list[str]]]:
    start, size, last = 0, 0, ""

    def feed() -> Iterator[str]:
        nonlocal start, size, last
        for number, last in lines:
            start, size = start if size else number, size + len(last)
            if size > ROW_LIMIT:
                raise BadRow(start, f"{TOO_LARGE}; or a quote is never closed")
            yield last

    reader = _reader(feed(), separator, strict=True, quotes=quotes)
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "end of data" in str(error):
                raise BadRow(start, "a quote is never closed") from None
            if separator != "\t" or size > len(last):
                cause = 'text follows a closing quote; quote the whole cell, and write "" inside it'
                raise BadRow(start, cause) from None
            cells = last.removesuffix("\n").split("\t")  # Most programs that write tabs quote nothing.
        if cells is None:
            return
        yield start, cells
        size = 0


def read_csv(pieces: Iterator[Line], rows: Selection, *, tabs: bool = False) -> Iterator[Row]:
    """Yield an object for each row. With `tabs`, another separator is taken only if it plainly splits every row."""
    lines = whole_lines(pieces)
    first = next(lines, (1, ""))
    declared = SEPARATOR_LINE.fullmatch(first[1])
    sample, lines = sampled(dropwhile(lambda line: line[0] not in rows, lines if declared else chain([first], lines)))
    if WEB_OF_SCIENCE.match(first[1]):
        return read_table(_cells(lines, "\t", quotes=False), rows)
    separator = declared[1] if declared else _choose_separator([line for line in sample if line[0] in rows], tabs)
    return read_table(_cells(lines, separator), rows)


def read_cells(pieces: Iterator[Line], rows: Selection) -> Iterator[Row]:
    """Cells copied from a spreadsheet. Only tabs part them, and those at the end of a row are often trimmed away."""
    return read_table(_cells(whole_lines(pieces), "\t"), rows, ragged=True)
