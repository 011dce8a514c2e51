"""Put lines that stand side by side into one row.

A file's own order is kept wherever it can be, since only that tells columns of prose from one another. But a file may
draw a table cell by cell or column by column, and a form's values after all of its labels.
"""

from itertools import pairwise

from fanout_core.documents.cells import Cell

Row = list[Cell]

_MOST_LINES_IN_A_CELL = 8
# A longer run of words beside another is an index or a list in columns, and no table.
_MOST_ROWS_OF_WORDS = 15


def rows_of(lines: list[Row], values: list[Cell]) -> list[Row]:
    """`values` are those of a form's fields, which are in no order."""
    rows: list[Row] = []
    prose = _prose(lines)
    place = 0
    while place < len(lines):
        line = lines[place]
        if rows and not _is_below(line[0], rows[-1]) and line[0].turn == rows[-1][0].turn:
            if not _starts_a_column(lines[place : place + 2]) and _continue_row(rows, line):
                place += 1
                continue
            if count := _lay_over(rows, _run(lines, place, prose), prose):
                place += count
                continue
        rows.append(line)
        place += 1
    for value in sorted(values, key=lambda cell: (-cell.y, cell.left)):
        _put_by_its_label(rows, value)
    return rows


def _is_below(cell: Cell, row: Row, by: float = 0.7) -> bool:
    return cell.y < min(each.low for each in row) - by * cell.size


def _is_under(cell: Cell, other: Cell, spacing: float) -> bool:
    """Whether it is on the next line, at most `spacing` sizes down."""
    return 0 < other.low - cell.y < spacing * max(cell.size, other.size) and cell.overlaps(other)


def _prose(lines: list[Row]) -> set[Cell]:
    """The cells that are lines of a paragraph."""
    found: set[Cell] = set()
    for above, below in pairwise(lines):
        if above[-1].is_long and len(below) == 1 and _is_under(below[0], above[-1], 2.1 if below[0].is_long else 1.35):
            found.update((above[-1], below[0]))
    return found


def _starts_a_column(lines: list[Row]) -> bool:
    cells = [line[0] for line in lines]
    return len(cells) == 2 and len(lines[0]) == 1 and cells[1].is_number and _is_under(cells[1], cells[0], 4)


def _continue_row(rows: list[Row], line: Row) -> bool:
    """Add the line to the row on its left, whose last cell may have run over several lines."""
    cell, start = line[0], len(rows) - 1
    while start and len(rows[start]) == 1 and not _is_below(cell, rows[start - 1], 0.75):
        wrapped, above = rows[start][0], rows[start - 1][-1]
        if not _is_under(wrapped, above, 1.45) or (wrapped.is_number and above.is_number):
            break
        start -= 1
    row, rest = rows[start], [each[0] for each in rows[start + 1 :]]
    last = row[-1]
    if len(rest) >= _MOST_LINES_IN_A_CELL or any(each.right > cell.left for each in (last, *rest)):
        return False
    # The first line of a tall cell is above a neighbour that is centred, but then it is on no earlier row's line.
    rise = cell.y - max(each.y for each in row)
    if rise > 3 * cell.size or (rise > cell.size and start and not _is_below(cell, rows[start - 1])):
        return False
    for each in rest:
        last.text += each.text if last.text.endswith("-") else f" {each.text}"
        last.left, last.right, last.low = min(last.left, each.left), max(last.right, each.right), each.low
        last.words = []
    row += line
    del rows[start + 1 :]
    return True


def _run(lines: list[Row], start: int, prose: set[Cell]) -> list[Row]:
    """The lines that go down the page from here. There are none if they only lead into a paragraph."""
    end = start
    while end < len(lines) and (end == start or _is_below(lines[end][0], lines[end - 1])):
        if prose.intersection(lines[end]):
            return lines[start:end] if end - start >= 3 or lines[start][0].is_number else []
        end += 1
    return lines[start:end]


def _lay_over(rows: list[Row], run: list[Row], prose: set[Cell]) -> int:
    """Put a run of lines into the earlier rows that they are level with, if most are. Returns how many it took."""
    homes = [_level_row(rows, line, prose) for line in run]
    while homes and homes[-1] is None and _is_below(run[len(homes) - 1][0], rows[-1]):
        homes.pop()
    run = run[: len(homes)]
    numbers = sum(any(cell.is_number for cell in line) for line in run)
    if homes.count(None) > 0.4 * len(run) or (len(run) > _MOST_ROWS_OF_WORDS and 2 * numbers < len(run)):
        return 0
    pairs = [(line, home) for line, home in zip(run, homes, strict=True) if home]
    if sum(len(line) > 1 and len(home) > 1 and line[0].left > home[-1].right for line, home in pairs) > 0.25 * len(run):
        return 0  # It is a table of its own, beside another.
    previous = None
    for line, home in zip(run, homes, strict=True):
        if home is None:
            near = previous or next(filter(None, homes))
            rows.insert(_place_of(near, rows) + (previous is not None), line)
            previous = previous and line
        else:
            home += line
            home.sort(key=lambda cell: cell.left)
            previous = home
    return len(run)


def _place_of(row: Row, rows: list[Row]) -> int:
    return next(place for place, each in enumerate(rows) if each is row)


def _level_row(rows: list[Row], line: Row, prose: set[Cell]) -> Row | None:
    cell = line[0]
    for row in reversed(rows):
        if abs(row[0].y - cell.y) < 0.45 * cell.size and row[0].turn == cell.turn:
            in_a_blank = row[0].left < cell.left < row[-1].left
            if (in_a_blank or not prose.intersection(row)) and not any(a.overlaps(b) for a in row for b in line):
                return row
    return None


def _put_by_its_label(rows: list[Row], value: Cell) -> None:
    """Into the nearest row that it is level with, or else on a row of its own under the nearest that is above it."""

    def distance(row: Row) -> float:
        return min(max(cell.left - value.right, value.left - cell.right, 0) for cell in row)

    near = [row for row in rows if row[0].turn == value.turn]
    if level := [row for row in near if any(abs(cell.y - value.y) < 0.7 * value.size for cell in row)]:
        row = min(level, key=distance)
        row.append(value)
        row.sort(key=lambda cell: cell.left)
    else:
        above = [row for row in near if row[0].y > value.y]
        label = min(above, key=lambda row: row[0].y - value.y + distance(row) / 4, default=None)
        rows.insert(_place_of(label, rows) + 1 if label else 0, [value])
