"""Write a page's rows as text, with each cell of a table behind as many tabs as it has columns before it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from fanout_core.documents.cells import Bars, Cell, Word, lines_of
from fanout_core.documents.marks import spelled
from fanout_core.documents.rows import Row, rows_of

# Rows of one cell that may follow each other inside a table: headings, and the further lines of a cell.
_MOST_LONE_ROWS = 4


@dataclass
class _Column:
    left: float
    right: float
    rows: set[int] = field(default_factory=set)
    cells: list[Cell] = field(default_factory=list)


def page_text(words: list[Word], values: list[Word], bars: Bars = ()) -> str:
    """The text of words that are in reading order, with a form's values put among them."""
    rows = rows_of(lines_of(words, bars), [Cell([value]) for value in values])
    return spelled("\n".join(line for block in _blocks(rows) for line in _lines(block)))


def _blocks(rows: list[Row]) -> Iterator[list[Row]]:
    """Each table, and each row that is in none."""
    table: list[Row] = []
    full: Row = []
    lone = 0
    for row in rows:
        if table and not _belongs(row, table[-1], full, lone):
            yield table
            table = []
        if len(row) > 1:
            full, lone = row if not table or len(row) >= len(full) else full, 0
        elif not table:
            yield [row]
            continue
        lone += len(row) == 1
        table.append(row)
    if table:
        yield table


def _belongs(row: Row, above: Row, full: Row, lone: int) -> bool:
    cell = row[0]
    drop = min(each.low for each in above) - max(each.y for each in row)
    if cell.turn != above[0].turn or not -3 * cell.size < drop < 4 * cell.size:
        return False
    if _is_a_caption(row, full) or _is_a_caption(full, row):
        return False
    return len(row) > 1 or (lone < _MOST_LONE_ROWS and sum(map(cell.overlaps, full)) <= 1)


def _is_a_caption(row: Row, other: Row) -> bool:
    """A label, and then a sentence that runs across the other row's columns."""
    return len(row) == 2 < len(other) and row[1].is_long and sum(map(row[1].overlaps, other)) > len(other) / 2


def _lines(rows: list[Row]) -> Iterator[str]:
    if len(rows) == 1:
        yield "\t".join(cell.text for cell in rows[0])
        return
    columns = _columns(rows)
    parted = [[piece for cell in row for piece in _parted(cell, columns)] if len(row) > 1 else row for row in rows]
    if parted != rows:
        rows, columns = parted, _columns(parted)
    places = {cell: place for place, column in enumerate(columns) for cell in column.cells}
    for row in rows:
        texts: list[list[str]] = [[] for _ in columns]
        for cell in row:
            texts[places[cell]].append(cell.text)
        line = "\t".join(map(" ".join, texts))
        yield line if len(row) > 1 else line.rstrip("\t")


def _columns(rows: list[Row]) -> list[_Column]:
    """The narrow cells of the fullest rows mark the columns out. A merged cell goes in the first that it covers."""
    columns: list[_Column] = []
    most = max(map(len, rows))
    ranks = [2 if len(row) == 1 else len(row) < 0.75 * most for row in rows]
    cells = [(cell, number) for number, row in enumerate(rows) for cell in row]
    for cell, number in sorted(cells, key=lambda each: (ranks[each[1]], each[0].right - each[0].left)):
        covered = [each for each in columns if cell.left < each.right and each.left < cell.right]
        if ranks[number] and not covered:  # It may be a heading, centred over the gap between two columns.
            near = [
                each
                for each in columns
                if cell.left - 2 * cell.size < each.right and each.left < cell.right + 2 * cell.size
            ]
            covered = near if len(near) > 1 else []
        free = [each for each in covered if number not in each.rows]
        if not free:
            columns.append(column := _Column(cell.left, cell.right))
            columns.sort(key=lambda each: each.left + each.right)
        else:
            # To reach a little way under the column before is not to cover it.
            column = free[len(free) > 1 and 0 < free[0].right - cell.left < 0.3 * cell.size]
            if len(covered) == 1 and len(rows[number]) > 1:
                column.left, column.right = min(column.left, cell.left), max(column.right, cell.right)
        column.rows.add(number)
        column.cells.append(cell)
    # A heading on the left of its column may not reach the numbers on the right.
    for place in range(len(columns) - 1, 0, -1):
        one, other = columns[place - 1 : place + 1]
        if one.rows.isdisjoint(other.rows) and not _are_apart(one, other):
            columns[place - 1 : place + 1] = [
                _Column(one.left, other.right, one.rows | other.rows, one.cells + other.cells)
            ]
    return columns


def _are_apart(one: _Column, other: _Column) -> bool:
    """Debits and credits never share a row either."""
    wide = other.left - one.right > one.cells[0].size
    return wide and all(sum(cell.is_number for cell in each.cells) > 1 for each in (one, other))


def _parted(cell: Cell, columns: list[_Column]) -> Iterator[Cell]:
    """In a tight table, a gap that is too narrow to tell by itself is one if the other rows have it too."""
    start = 0
    for place in range(1, len(cell.words)):
        last, word = cell.words[place - 1 : place + 1]
        if word.left - last.right > 0.4 * word.size:
            before = [each for each in columns if each.left < last.right and last.left < each.right]
            after = [each for each in columns if each.left < word.right and word.left < each.right]
            if before and after and before[-1].right < after[0].left:
                yield Cell(cell.words[start:place])
                start = place
    yield Cell(cell.words[start:]) if start else cell
