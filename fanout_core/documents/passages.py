"""Where a passage stands in a text, in order to mark it. Only letters and digits count, in any case."""

import re
import unicodedata
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate

Span = tuple[int, int]

_MOST = 200  # Marks in one text.
# Letters and digits. A shorter piece of a passage would be found by chance.
_PIECE = 10
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_NUMBER_BEFORE, _NUMBER_AFTER = re.compile(r"(\d[.,]?)*\Z"), re.compile(r"([.,]?\d)*")


def whole(text: str, passage: str) -> list[Span]:
    """Each place where all of it stands. "5 mg" does not stand in "2.5 mg"."""
    wanted, searched = _key(passage), _key(text)
    if not wanted or wanted not in searched:
        return []
    spans = _in_text(text, [found.span() for found in re.finditer(re.escape(wanted), searched)])
    return [span for span in spans if _numbers(_widened(text, *span)) == _numbers(passage)][:_MOST]


def pieces(text: str, passage: str, least: float) -> list[Span]:
    """The longest pieces of it that stand in the text, if together they are at `least` this share of it."""
    wanted, searched = _key(passage), _key(text)
    spans, start = [], 0
    while start + _PIECE <= len(wanted):
        size = 1
        if wanted[start : start + _PIECE] in searched:
            sizes = range(1, len(wanted) - start + 1)
            size = bisect_right(sizes, False, key=lambda n: wanted[start : start + n] not in searched)
            place = searched.find(wanted[start : start + size])
            spans.append((place, place + size))
        start += size
    enough = spans and sum(end - start for start, end in spans) >= least * len(wanted)
    return _in_text(text, sorted(spans)) if enough else []


@lru_cache(2**16)
def _plain(character: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", character).casefold()))


def _key(text: str) -> str:
    return "".join(map(_plain, text))


def _in_text(text: str, spans: list[Span]) -> list[Span]:
    """From places in the text's key to places in the text."""
    ends = list(accumulate(map(len, map(_plain, text))))
    return [(bisect_right(ends, start), bisect_right(ends, end - 1) + 1) for start, end in spans]


def _widened(text: str, start: int, end: int) -> str:
    """With the rest of a number that it begins or ends in."""
    before = text[start].isdigit() and _NUMBER_BEFORE.search(text[max(0, start - 40) : start])
    after = text[end - 1].isdigit() and _NUMBER_AFTER.match(text, end)
    return (before[0] if before else "") + text[start:end] + (after[0] if after else "")


def _numbers(text: str) -> list[str]:
    """The reader's signs for scripts are not in a PDF's own text, and a separator of thousands changes no number."""
    return _NUMBER.findall(re.sub(r"[_^]|(?<=\d),(?=\d{3}(?!\d))", "", unicodedata.normalize("NFKC", text)))
