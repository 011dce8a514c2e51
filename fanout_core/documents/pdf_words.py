"""The words of a PDF's page, each with its place.

Asking PDFium about every letter would take several times as long as reading the page. So only a word's ends are
measured, unless something may change inside it.
"""

import ctypes
import math
import re
import struct
from bisect import bisect_left, bisect_right
from typing import Any

from pypdfium2 import raw

from fanout_core.documents import marks
from fanout_core.documents.cells import Word, lines_of, turned
from fanout_core.documents.pdf_drawing import Box, Drawing, address, quick
from fanout_core.documents.symbols import UNKNOWN, from_symbols

# PDFium puts U+FFFE for a hyphen that ends a line. Dropping it would also join "well-known".
_WORD = re.compile("[^ \t\r\n\ufffe]+\ufffe?|\ufffe")
# Dots that lead to a number, and the blank that a form leaves for a value.
_LEADER = re.compile(r"[._…·]{4,}|(?:\. ){4,}\.?")
# A script inside a word is nearly always a digit, as in H2O and 10^6/L.
_DIGIT_INSIDE = re.compile(r".\d.")
_STOPS = ".,;:)]%"
_PLAIN_NUMBER = re.compile(r"[-(\[$€£]*\d[\d.,]*[.,;:)\]%]*")
_UNREADABLE = re.compile("[\x00-\x08\x0b-\x1f\x80-\x9f\ue000-\uf8ff\ufdd0-\ufdef\ufffd]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ORDINARY = re.compile("[a-z0-9]")
# Where TeX's fonts have their ligatures and the dash of a range.
_TEX = dict(zip("\x0b\x0c\x0e\x0f\x1b\x1c\x1d\x1e\x1f\x15", "ff fi ffi ffl ff fi fl ffi ffl –".split(), strict=True))  # noqa: SIM905
_TEX_CODE = re.compile("[\x0b\x0c\x0e\x0f\x1b-\x1f](?=[a-z])|(?<=[a-z]{2})[\x0b\x1b]|(?<=[0-9])\x15(?=[0-9])")
_RECT = struct.Struct("4f")
_loose_box, _is_unmapped = quick(raw.FPDFText_GetLooseCharBox), quick(raw.FPDFText_HasUnicodeMapError)


class PageWords:
    def __init__(self, text_page: Any, drawing: Drawing, struck: list[Box], frame: Box) -> None:
        """`struck` has the lines that annotations draw through the text, and `frame` is the part that is shown."""
        self._page, self._drawing, self._frame = text_page.raw, drawing, frame
        self._rules = sorted({((box[1] + box[3]) / 2, box[0], box[2]) for box in (*drawing.rules, *struck)})
        self._heights = [rule[0] for rule in self._rules]
        self._special = {band for box in drawing.special for band in _bands(box[1], box[3])}
        self._rect, self._matrix = raw.FS_RECTF(), raw.FS_MATRIX()
        self._to_rect = ctypes.byref(self._rect)
        self._x, self._y = ctypes.c_double(), ctypes.c_double()
        self._edges: tuple[float, float] | None = None
        self._line = (0.0, 1.0, 0)
        self._is_tex = False
        count = text_page.count_chars()
        text = text_page.get_text_range(errors="surrogatepass") if count else ""
        if len(text) != count:  # It leaves some characters out, and then its places are not theirs.
            text = "".join(chr(min(raw.FPDFText_GetUnicode(self._page, at), 0x10FFFF)) for at in range(count))
            text = re.sub(
                "\x02", lambda at: "\ufffe" if raw.FPDFText_IsHyphen(self._page, at.start()) else "\x02", text
            )
        self._text = _LEADER.sub(lambda leader: " " * len(leader[0]), text)

    def read(self) -> list[Word]:
        """In the file's order. A character that the file gives no meaning comes as U+FFFD."""
        words: list[Word] = []
        found = list(_WORD.finditer(self._text))
        unmapped = self._unmapped(found)
        left, bottom, right, top = self._frame
        line = None
        for match in found:
            text, (start, end) = match[0], match.span()
            box = self._box(start)
            if box[2] < left or box[0] > right or box[3] < bottom or box[1] > top:
                continue
            if self._line_of(start, box) != line:
                y, size, turn = line = self._line
                may_be_struck = not turn and bool(self._rules_through(y, size))
                is_special = bool(self._special) and bool(turn or self._special.intersection(_bands(box[1], box[3])))
            last = self._box(end - 1) if end - start > 1 else box
            # A letter with an accent has a taller box, on the same baseline.
            even = (last[1] == box[1] and last[3] == box[3] and not turn) or self._line_of(end - 1, last) == line
            if even and text[-1] in _STOPS and (stem := len(text.rstrip(_STOPS))) > 1:
                even = self._line_of(start + stem - 1, self._box(start + stem - 1)) == line
            if turn:
                box, last = turned_box(box, turn), turned_box(last, turn)
            word = Word(text, box[0], last[2], y, size, turn)
            if last[0] < box[0]:  # It is written from right to left.
                word.left, word.right = last[0], box[2]
            if (
                not even
                or start in unmapped
                or is_special
                or (not text.isalpha() and _DIGIT_INSIDE.search(text) and not _PLAIN_NUMBER.fullmatch(text))
                or (may_be_struck and self._is_crossed(word, wholly=False))
            ):
                words += self._by_letter(start, end, unmapped)
            else:
                word.text = text if text.isalnum() else self._cleaned(text)
                words.append(word)
        return self._with_fractions(words) if self._rules else words

    def _unmapped(self, found: list[re.Match[str]]) -> set[int]:
        """The starts of the words for whose letters PDFium could only repeat the font's codes."""
        flagged = [each for each in found if _is_unmapped(self._page, each.start()) == 1]
        # Old fonts, such as TeX's bitmaps, name no letters but have each at its usual code.
        codes = "".join(each[0] for each in flagged)
        if len(codes) > 5 and len(_ORDINARY.findall(codes)) > max(
            0.5 * len(codes), 10 * len(_UNREADABLE.findall(codes))
        ):
            self._is_tex = True
            return set()
        return {each.start() for each in flagged}

    def _box(self, place: int) -> Box:
        _loose_box(self._page, place, self._to_rect)
        left, top, right, bottom = _RECT.unpack(self._rect)
        return left, bottom, right, top

    def _line_of(self, place: int, box: Box) -> tuple[float, float, int]:
        """A character's baseline, size and turn. They are the last one's if its box has the same top and bottom."""
        if (box[1], box[3]) != self._edges or self._line[2]:
            matrix = self._matrix
            raw.FPDFText_GetMatrix(self._page, place, matrix)
            raw.FPDFText_GetCharOrigin(self._page, place, self._x, self._y)
            size = raw.FPDFText_GetFontSize(self._page, place)
            turn = round(math.atan2(matrix.b, matrix.a) / (math.pi / 2) + 2 * (size < 0)) % 4
            size, height = abs(size) * math.hypot(matrix.c, matrix.d), box[2] - box[0] if turn % 2 else box[3] - box[1]
            if not 0.15 * height < size < 6 * height:  # A font that draws its own letters has its own scale.
                size = 1.4 * height or size
            self._edges = box[1], box[3]
            self._line = turned(self._x.value, self._y.value, turn)[1], max(size, 0.1), turn
        return self._line

    def _by_letter(self, start: int, end: int, unmapped: set[int]) -> list[Word]:
        """A word in pieces, each of one baseline and size, and struck out or not."""
        pieces: list[tuple[Word, bool]] = []
        for place in range(start, end):
            piece = address(raw.FPDFText_GetTextObject(self._page, place)) if self._special else None
            if piece in self._drawing.hidden:
                continue
            text, box = self._text[place], self._box(place)
            if font := self._drawing.symbols.get(piece):
                is_code = _is_unmapped(self._page, place) == 1
                text = from_symbols(text, font, letters_only=not is_code).replace(UNKNOWN, "•")
            elif start in unmapped and _is_unmapped(self._page, place) == 1:
                text = UNKNOWN
            y, size, turn = self._line_of(place, box)
            box = turned_box(box, turn)
            letter = Word(text, box[0], box[2], y, size, turn, glued=bool(pieces))
            crossed = bool(self._rules) and self._is_crossed(letter, wholly=True)
            if pieces and pieces[-1][1] == crossed and abs((word := pieces[-1][0]).y - y) < 0.05 * size:
                word.text += text
                word.left, word.right = min(word.left, box[0]), max(word.right, box[2])
                word.size = max(word.size, size)
            else:
                pieces.append((letter, crossed))
        for word, crossed in pieces:
            word.text = marks.marked(self._cleaned(word.text), marks.STRUCK) if crossed else self._cleaned(word.text)
        return [word for word, _ in pieces]

    def _cleaned(self, text: str) -> str:
        if self._is_tex:
            text = _TEX_CODE.sub(lambda code: _TEX[code[0]], text)
        if _SURROGATE.search(text):
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return _UNREADABLE.sub(UNKNOWN, text).replace("\ufffe", "-")

    def _rules_between(self, low: float, high: float) -> list[tuple[float, float, float]]:
        return self._rules[bisect_left(self._heights, low) : bisect_right(self._heights, high)]

    def _rules_through(self, y: float, size: float) -> list[tuple[float, float, float]]:
        return self._rules_between(y + 0.18 * size, y + 0.48 * size)

    def _is_crossed(self, word: Word, *, wholly: bool) -> bool:
        """Whether a line runs through it that starts and ends with text, as one in a chart or a table does not."""
        middle = (word.left + word.right) / 2
        for y, left, right in () if word.turn else self._rules_through(word.y, word.size):
            if left < middle < right if wholly else left < word.right and word.left < right:
                reach = 0.4 * word.size
                ends = (raw.FPDFText_GetCharIndexAtPos(self._page, x, y, reach, reach) for x in (left, right))
                if all(end >= 0 for end in ends):
                    return True
        return False

    def _with_fractions(self, words: list[Word]) -> list[Word]:
        """Join the words above and below a bar that is as wide as they are, and level with the text beside it."""
        for place in range(len(words) - 1, 0, -1):
            if place >= len(words) or (below := words[place]).y >= (above := words[place - 1]).y - 0.5 * above.size:
                continue
            for y, left, right in self._rules_between(below.y + 0.4 * below.size, above.y):
                if above.y - below.y > 2.2 * above.size or above.turn:
                    break
                if not (left - 1 < above.left and above.right < right + 1 and left - 1 < below.left < right):
                    continue
                start, end = place, place
                while start and left - 1 < words[start - 1].left and 0 < words[start - 1].y - y < above.size:
                    start -= 1
                while end < len(words) and words[end].right < right + 1 and 0 < y - words[end].y < 1.5 * below.size:
                    end += 1
                if not start < place < end or max(above.right, words[end - 1].right) < right - 0.4 * above.size:
                    continue
                for beside in words[max(start - 1, 0) : start] + words[end : end + 1]:
                    near = max(left - beside.right, beside.left - right) < 0.7 * beside.size
                    if near and 0.1 < (y - beside.y) / beside.size < 0.5:
                        text = marks.fraction(_joined(words[start:place]), _joined(words[place:end])).strip()
                        words[start:end] = [Word(text, left, right, beside.y, beside.size)]
                        break
                break
        return words


def _joined(words: list[Word]) -> str:
    return " ".join(cell.text for line in lines_of(words) for cell in line)


def _bands(bottom: float, top: float) -> range:
    return range(int(max(bottom, -1e4)) // 4, int(min(top, 2e4)) // 4 + 1)


def turned_box(box: Box, turn: int) -> Box:
    if not turn:
        return box
    (x, y), (other_x, other_y) = turned(box[0], box[1], turn), turned(box[2], box[3], turn)
    return min(x, other_x), min(y, other_y), max(x, other_x), max(y, other_y)
