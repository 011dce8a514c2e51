"""A document's text, cut to fit in a result, with what a person should know about it."""

import json
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any, Self

from fanout_core.documents import Document, Page

# Bytes of text as ASCII JSON, its largest spelling. A result holds 4 MiB; the rest is room for an LLM's fields.
MAX_TEXT_BYTES = 3 * 1024 * 1024
# Runs of pages that a note names.
_MAX_NAMED = 20


@dataclass
class Text:
    """`page_starts` has the place in `text` where each page begins, if the file has fixed pages."""

    pages: int
    text: str
    truncated: bool
    page_starts: list[int] = field(default_factory=list)
    ocr_pages: list[int] = field(default_factory=list)
    unread_pictures: list[int] = field(default_factory=list)
    guessed_encoding: str | None = None
    scans: dict[int | None, Page] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, document: Document) -> Self:
        whole, pages = document.text, document.pages
        text = start_that_fits(whole, MAX_TEXT_BYTES)
        starts = [0, *accumulate(len(page.text) + len("\n\n") for page in pages[:-1])]
        return cls(
            pages=document.page_count,
            text=text if text.strip() else "",
            truncated=document.truncated or len(text) < len(whole),
            page_starts=[start for start in starts if start <= len(text)] if pages[0].number else [],
            ocr_pages=[page.number or 1 for page in pages if page.ocr],
            unread_pictures=[page.number or 1 for page in pages if page.unread_picture],
            guessed_encoding=document.guessed_encoding,
            scans={page.number: page for page in pages if page.ocr_lines},
        )

    def page_at(self, place: int) -> int | None:
        return bisect_right(self.page_starts, place) or None

    @property
    def note(self) -> str | None:
        """Why text is missing, or may be wrong."""
        notes = {
            f"the text was cut after {len(self.text):,} characters, to fit in a result": self.truncated,
            "no text was found": not (self.text or self.truncated),
            f"OCR read {_named(self.ocr_pages)}": self.ocr_pages,
            f"a large picture was not read on {_named(self.unread_pictures)}": self.unread_pictures,
            f"the encoding was guessed to be {self.guessed_encoding}": self.guessed_encoding,
        }
        return "; ".join(note for note, applies in notes.items() if applies) or None

    def as_result(self) -> dict[str, Any]:
        rare = {"ocr_pages": self.ocr_pages, "note": self.note}
        result = {"pages": self.pages, "text": self.text, "truncated": self.truncated}
        return result | {name: value for name, value in rare.items() if value}


def start_that_fits(text: str, size: int) -> str:
    """The longest start of the text that takes at most `size` bytes as ASCII JSON."""
    if _json_size(text) <= size:
        return text
    return text[: bisect_right(range(1, len(text)), size, key=lambda length: _json_size(text[:length]))]


def _json_size(text: str) -> int:
    return len(json.dumps(text)) - len('""')


def _named(pages: list[int]) -> str:
    """Such as "pages 2-4, 9"."""
    runs = [[page for _, page in run] for _, run in groupby(enumerate(pages), lambda each: each[1] - each[0])]
    names = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MAX_NAMED]]
    return f"page{'s' * (len(pages) > 1)} {', '.join(names)}{' and more' * (len(runs) > _MAX_NAMED)}"
