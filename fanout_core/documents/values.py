"""A document's text, and the kinds of file that have one."""

from dataclasses import dataclass

# Raise it whenever a file would give another text, since it is part of the key under which a text is cached.
READER_VERSION = 2

HTML = (".html", ".htm", ".xhtml")
PICTURES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
SUFFIXES = (".pdf", ".docx", *HTML, ".txt", ".text", ".md", ".markdown", ".rst", *PICTURES)


@dataclass(frozen=True)
class Page:
    """`number` counts from 1, and is None in a file with no fixed pages.

    `ocr` says that OCR read some or all of it, and `unread_picture` that it has a large picture beside its own text.
    """

    number: int | None
    text: str
    ocr: bool = False
    unread_picture: bool = False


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
