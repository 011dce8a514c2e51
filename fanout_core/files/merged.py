"""A sheet's merged cells. A workbook stores the value in the first of them, and a person reads it in all."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from fanout_core.files import bounded

# Columns and rows from 1, in openpyxl's order: left, top, right, bottom.
Range = tuple[Any, ...]

_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref\s*=\s*["']([A-Z]{1,3}[0-9]+:[A-Z]{1,3}[0-9]+)["']""")


class _Covered(str):
    """A cell under the one to its left. It counts as empty, so that a wide title is not taken for a header."""

    value: Any


def ranges(sheet: Any) -> list[Range]:
    """They follow the last row, and openpyxl gives them only for a sheet that it holds whole."""
    from openpyxl.utils import range_boundaries

    found: set[bytes] = set()
    with sheet._get_source() as source:
        tail = b""
        while chunk := source.read(2**20):
            if b"mergeCell" in (text := tail + chunk):
                found.update(_MERGED.findall(text))
            tail = text[-200:]
            bounded.allow()
    return [range_boundaries(reference.decode()) for reference in found]


def spread(rows: Iterable[tuple[int, list[Any]]], merged: list[Range]) -> Iterator[tuple[int, list[Any]]]:
    """Give each cell of a range the range's value. A row with no value of its own stays empty."""
    waiting = sorted(merged, key=lambda one: -one[1])
    current: list[tuple[Range, Any]] = []
    for number, cells in rows:
        while waiting and waiting[-1][1] <= number:
            left = waiting[-1][0]
            current.append((waiting.pop(), cells[left - 1] if left <= len(cells) else ""))
        current = [(one, value) for one, value in current if one[3] >= number and value != ""]
        if current and cells.count("") < len(cells):
            for (left, _, right, _), value in current:
                covered = _Covered()
                covered.value = value.strip() if isinstance(value, str) and "\n" not in value else value
                cells += [""] * (right - len(cells))
                cells[left - 1 : right] = [value, *[covered] * (right - left)]
        yield number, cells


def shown(cell: Any) -> Any:
    return cell.value if isinstance(cell, _Covered) else cell
