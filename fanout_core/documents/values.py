"""A document's text, and the kinds of file that have one."""

from dataclasses import dataclass, field
from itertools import accumulate

from fanout_core.documents import passages

# Raise it whenever a file would give another text, since it is part of the key under which a text is cached.
READER_VERSION = 2

HTML = (".html", ".htm", ".xhtml")
PICTURES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
SUFFIXES = (".pdf", ".docx", *HTML, ".txt", ".text", ".md", ".markdown", ".rst", *PICTURES)

# Left, top, right and bottom, as shares of a page as it is shown.
Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Page:
    """`number` counts from 1, and is None in a file with no fixed pages.

    `ocr` says that OCR read some or all of it, and `unread_picture` that it has a large picture beside its own text.
    `ocr_lines` has each line that OCR saw, with its place.
    """

    number: int | None
    text: str
    ocr: bool = False
    unread_picture: bool = False
    ocr_lines: list[tuple[str, Box]] = field(default_factory=list, compare=False, repr=False)

    def boxes(self, passage: str) -> list[Box]:
        """The places of the `ocr_lines` that hold a passage, or else pieces of it."""
        text = "".join(f"{line}\n" for line, _ in self.ocr_lines)
        spans = passages.whole(text, passage)[:1] or passages.pieces(text, passage, 0)
        ends = accumulate(len(line) + 1 for line, _ in self.ocr_lines)
        return [
            box
            for (line, box), end in zip(self.ocr_lines, ends, strict=True)
            if any(first < end and last >= end - len(line) for first, last in spans)
        ]


@dataclass(frozen=True)
class Document:
    """`guessed_encoding` is set if the file did not name its own and was not in UTF-8."""

    pages: list[Page]
    page_count: int
    truncated: bool = False
    guessed_encoding: str | None = None

    @property
    def text(self) -> str:
        """All pages, with a blank line between them."""
        return "\n\n".join(page.text for page in self.pages)


def kind_of(name: str) -> str | None:
    """The ending that decides how a file is read, or None if it cannot be."""
    return next((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), None)
