"""From the lines that OCR found to words in reading order."""

import math
from statistics import fmean, median

from fanout_core.documents.cells import Cell, Word, lines_of, turned
from fanout_core.documents.symbols import UNKNOWN

Point = tuple[float, float]
# A line's text and its corners, clockwise from the top left as it is read.
Line = tuple[str, list[Point]]


def words_of(lines: list[Line]) -> list[Word]:
    """A word for each line, with y upwards. A page that lay askew in the scanner is set straight."""
    if not lines:
        return []
    longer = sorted((corners for _, corners in lines), key=lambda each: -math.dist(*each[:2]))[: len(lines) // 2 + 1]
    angles = [math.atan2(end[1] - start[1], end[0] - start[0]) for start, end, *_ in longer]
    turn = round(math.atan2(sum(map(math.sin, angles)), sum(map(math.cos, angles))) / (math.pi / 2)) % 4
    skew = median(math.remainder(angle, math.pi / 2) for angle in angles)
    middle = complex(*(fmean(corners[0][axis] for _, corners in lines) for axis in (0, 1)))
    back = complex(math.cos(skew), -math.sin(skew))
    words = []
    for text, corners in lines:
        straight = [(complex(*corner) - middle) * back + middle for corner in corners]
        across, up = zip(*(turned(point.real, point.imag, turn) for point in straight), strict=True)
        # A box has a margin around its letters.
        size = max(0.8 * min(math.dist(*corners[1:3]), max(up) - min(up)), 0.1)
        margin = min(0.15 * size, (max(across) - min(across)) / 4)
        words.append(
            Word(text, min(across) + margin, max(across) - margin, fmean(up) - 0.3 * size, size, turn, exact=False)
        )
    return words


def merged(own: list[Word], seen: list[Word]) -> list[Word]:
    """A page's own words where they are sound, and OCR's for the rest, in reading order."""
    sound = [cell for line in lines_of(own) for cell in line if UNKNOWN not in cell.text]
    added = []
    for word in seen:
        cell = Cell([word])
        same = [each for each in sound if each.turn == cell.turn and abs(each.y - cell.y) < 0.6 * cell.size]
        same = [each for each in same if each.overlaps(cell)]
        covered = sum(min(each.right, cell.right) - max(each.left, cell.left) for each in same)
        if covered < 0.7 * (cell.right - cell.left):
            added.append(cell)
            sound = [
                each
                for each in sound
                if each not in same or each.left < cell.left - cell.size or each.right > cell.right + cell.size
            ]
    cells = added + sound
    turns = dict.fromkeys(cell.turn for cell in cells)
    return [word for turn in turns for cell in _in_order([c for c in cells if c.turn == turn]) for word in cell.words]


def _in_order(cells: list[Cell]) -> list[Cell]:
    """Row by row, but columns of prose one after the other."""
    long = [cell for cell in cells if cell.is_long and not cell.is_number]

    def balance(x: float, among: list[Cell]) -> int:
        return min(sum(cell.right <= x for cell in among), sum(cell.left >= x for cell in among))

    gutter = max((cell.left - 0.1 * cell.size for cell in long), key=lambda x: balance(x, long), default=0)
    if balance(gutter, long) < 3:
        return _by_rows(cells)
    ordered: list[Cell] = []
    band: list[Cell] = []
    for cell in [*_by_rows(cells), None]:
        if cell and not cell.left < gutter - cell.size < gutter < cell.right:
            band.append(cell)
            continue
        lines = [each for each in band if each in long]
        left = [each for each in band if each.left + each.right < 2 * gutter]
        if balance(gutter, lines) >= 3 and len(lines) > 0.5 * len(band):
            band = _in_order(left) + _in_order([each for each in band if each not in left])
        ordered += band + ([cell] if cell else [])
        band = []
    return ordered


def _by_rows(cells: list[Cell]) -> list[Cell]:
    rows: list[list[Cell]] = []
    for cell in sorted(cells, key=lambda each: -each.y):
        level = rows and fmean(each.y for each in rows[-1]) - cell.y < 0.5 * cell.size
        if level and not any(min(each.right, cell.right) - max(each.left, cell.left) > cell.size for each in rows[-1]):
            rows[-1].append(cell)
        else:
            rows.append([cell])
    for row in rows:
        # OCR's baselines are estimates. With one for the whole row, it stays one line.
        y = fmean(cell.y for cell in row)
        for word in (word for cell in row for word in cell.words):
            word.y = y
    return [cell for row in rows for cell in sorted(row, key=lambda each: each.left)]
