"""Find a quotation in a document, however the lines of either are broken."""

import re
import unicodedata
from bisect import bisect_right
from itertools import pairwise

from .texts import Text

# Typeset quotes and dashes count as the typed ones, and what is invisible is dropped.
_PLAIN = str.maketrans("‘’‚“”„‐‑‒–—−", "'''\"\"\"------", "\u00ad\u200b\u200c\u200d\ufeff")
# Hyphens and white space, except where they change a number: 10-20 and 10 20 are not 1020, nor is "2. 5" 2.5.
_IGNORED = re.compile(r"(?<=[^\W\d])-|-(?! ?[.\d])|(?<!\d)(?<!\d[.,]) | (?!\d)")
# Raised and lowered digits, which NFKC would put on the line: 10⁶ is not 106.
_SCRIPTS = re.compile("([⁺⁻]?[⁰¹²³⁴-⁹]+)|[₊₋]?[₀-₉]+")
# Their signs count only after a digit, so CO2 is CO_2.
_IDLE_SIGNS = re.compile(r"(?<!\d)[_^]")
_STRUCK = re.compile(r"\[struck out: [^\]]*\]")


class Pages:
    """A document's text, prepared for searching."""

    def __init__(self, document: Text) -> None:
        self._document = document
        self._starts: list[int] = []
        pieces, length = [""], 0
        for start, end in pairwise([*(document.page_starts or [0]), len(document.text)]):
            page = _squeezed(document.text[start:end])
            if pieces[-1][-2:].rstrip(".,")[-1:].isdigit() and page[:1].isdigit():
                page = f" {page}"
            self._starts.append(length)
            pieces.append(page)
            length += len(page)
        self._text = "".join(pieces)

    def find(self, quotation: str, near: int) -> tuple[bool, int | None]:
        """Whether it is in the text, and on which page if there are pages. The search starts at the page of `near`."""
        wanted = _squeezed(quotation).strip('"').removeprefix("...").removesuffix("...")
        if not any(character.isalnum() for character in wanted):
            return False, None
        # "n = 12" is not in "n = 120", nor "5 mg" in "2.5 mg", nor "10" in "10^6".
        before = r"(?<![\d^_])(?<!\d[.,])" if wanted[0].isdigit() else ""
        after = r"(?![.,]?\d|\^[-+(]?\d)" if wanted[-1].isdigit() else ""
        pattern = re.compile(before + re.escape(wanted) + after)
        first = self._starts[(self._document.page_at(near) or 1) - 1]
        if not (found := pattern.search(self._text, first) or pattern.search(self._text)):
            return False, None
        return True, bisect_right(self._starts, found.start()) if self._document.page_starts else None


def _squeezed(text: str) -> str:
    """What is struck out is left out, since it is no evidence."""
    text = _SCRIPTS.sub(lambda found: ("^" if found[1] else "_") + found[0], _STRUCK.sub(" ", text))
    text = _IDLE_SIGNS.sub("", unicodedata.normalize("NFKC", text))
    return _IGNORED.sub("", " ".join(text.casefold().translate(_PLAIN).split()))
