"""From the words on a page to its lines, each cut into cells at its wide gaps.

Lengths are in the page's units, with y upwards, and are judged against the size of the type.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from fanout_core.documents.marks import LOWERED, RAISED, marked

# The upright lines that are drawn on a page: left, bottom, right and top.
Bars = Sequence[tuple[float, float, float, float]]

NUMBER = re.compile(r"[-–−+(<>~$€£¥]*\d[\d.,:/ ]*[%)*]*")
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdcf\ufdf0-\ufefc]")
# A bullet or a currency's sign belongs to what follows it, however far off that is.
_PREFIXES = frozenset("•·▪■●○◦➢❖♦$€£¥")


@dataclass(slots=True)
class Word:
    """`y` is its baseline. Text that is turned by `turn` quarters has its place in a frame that is turned with it."""

    text: str
    left: float
    right: float
    y: float
    size: float
    turn: int = 0
    glued: bool = False  # No space comes before it.
    exact: bool = True  # Its baseline and size are the file's own, and so can tell a superscript.


class Cell:
    """Words that belong together. `y` is the baseline of its first line, and `low` that of its last."""

    __slots__ = ("left", "low", "right", "size", "text", "turn", "words", "y")

    def __init__(self, words: list[Word]) -> None:
        first, last = words[0], words[-1]
        self.words, self.turn = words, first.turn
        self.left, self.right = min(first.left, last.left), max(first.right, last.right)
        self.y = self.low = first.y
        self.size = max(first.size, last.size)
        self.text = "".join([each.text if each.glued else " " + each.text for each in words]).lstrip(" ")

    def overlaps(self, other: "Cell") -> bool:
        return self.left < other.right and other.left < self.right

    @property
    def is_number(self) -> bool:
        return NUMBER.fullmatch(self.text) is not None

    @property
    def is_long(self) -> bool:
        """Whether it could be a line of a paragraph."""
        return self.right - self.left > 11 * self.size and not self.text.endswith((":", "?", "："))


def turned(x: float, y: float, turn: int) -> tuple[float, float]:
    """A point of the page in the frame of text that is turned anticlockwise by so many quarters."""
    return ((x, y), (y, -x), (-x, -y), (-y, x))[turn]


def lines_of(words: list[Word], bars: Bars = ()) -> list[list[Cell]]:
    """The lines in the order of their words, with superscripts and subscripts marked."""
    lines: list[list[Word]] = []
    line: list[Word] = []
    for word in words:
        if line and _goes_on(line, word):
            line.append(word)
        else:
            lines.append(line := [word])
    return [_cells(line, bars) for line in lines]


def _goes_on(line: list[Word], word: Word) -> bool:
    """Whether the word is next on the line. A script is marked, and put on its line's baseline."""
    last = line[-1]
    gap = word.left - last.right
    if word.turn != last.turn:
        return word.glued
    if last.text[-1] in (RAISED[1], LOWERED[1]) and abs(gap) < 0.12 * last.size:
        word.glued = True  # PDFium puts a space wherever the baseline changes.
    if word.y == last.y and gap >= 0:
        return True
    size, rise = max(last.size, word.size), word.y - last.y
    if word.exact and last.exact and -1.2 * size < gap < 0.5 * size:
        if mark := _script(rise / last.size, word.size / last.size, gap / size):
            word.text, word.glued = marked(word.text, mark), gap < 0.2 * size
            word.y, word.size = last.y, last.size
            return True
        # One that starts its line, as a footnote's number does.
        if len(line) == 1 and gap > -0.2 * size and _script(-rise / word.size, last.size / word.size, 1) == RAISED:
            last.text, last.y, last.size = marked(last.text, RAISED), word.y, word.size
            word.glued = gap < 0.12 * size
            return True
    # PDFium puts no space between digits that stand one above the other, since Chinese may be written so.
    if word.glued and (abs(rise) < 0.8 * size or word.text >= "\u2e80"):
        return True
    return abs(rise) < 0.4 * size and (gap > -size or bool(_RIGHT_TO_LEFT.search(word.text + last.text)))


def _script(rise: float, size: float, gap: float) -> str | None:
    """Each is a share of the size of the text on the line."""
    if 0.4 < size < 0.9:
        return RAISED if 0.15 < rise < 0.8 else LOWERED if -0.55 < rise < -0.07 else None
    if 0.9 <= size < 1.05 and abs(gap) < 0.12:
        return RAISED if 0.22 < rise < 0.7 else LOWERED if -0.5 < rise < -0.15 else None
    return None


def _cells(line: list[Word], bars: Bars) -> list[Cell]:
    gaps = [b.left - a.right if b.left >= a.left else a.left - b.right for a, b in pairwise(line)]
    if len(line) == 1 or max(gaps) <= 0.45 * line[0].size:
        return [Cell(line)]
    middle = line[0].y + 0.3 * line[0].size
    edges = [] if line[0].turn else [left for left, bottom, _, top in bars if bottom <= middle <= top]
    cells, start = [], 0
    for place, gap in enumerate(gaps, 1):
        last, word = line[place - 1], line[place]
        if gap > 0.45 * word.size and _is_between_cells(last, word, gap, gaps, edges):
            cells.append(Cell(line[start:place]))
            start = place
    cells.append(Cell(line[start:]))
    return cells


def _is_between_cells(last: Word, word: Word, gap: float, gaps: list[float], edges: list[float]) -> bool:
    """`gaps` are all those in the line, and `edges` the upright lines that cross it."""
    size = max(last.size, word.size)
    if last.text in _PREFIXES and (gap < 4 * size or last.text in "$€£¥") and last.text not in "●○■":
        return False
    if NUMBER.fullmatch(last.text) and NUMBER.fullmatch(word.text):
        # A space between thousands is no wider than a digit, even on a typewriter.
        return gap > 0.7 * size
    if edges:
        before = max((edge for edge in edges if edge < word.left), default=-math.inf)
        if before > last.right - 0.1 * size:
            return True
        # However far apart they are, the words in a narrow box are one cell, which is justified.
        if min((edge for edge in edges if edge > word.left), default=math.inf) - before < 14 * size:
            return gap > 0.9 * size and bool(NUMBER.fullmatch(word.text)) and len(edges) < 3
    # The spaces of a justified line are wide, but all alike.
    return gap > 2 * size or (
        gap > 0.9 * size and sum(abs(each - gap) < 0.1 * gap for each in gaps) < max(3, len(gaps) - 2)
    )
