"""Turn a local file into pages of text. The parsers run, and their libraries load, in a process of their own."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from fanout_core.documents import ocr
from fanout_core.documents.values import HTML, PICTURES, Document, Page
from fanout_core.files import bounded
from fanout_core.model.errors import InvalidInput, PermanentError

# Characters, which the caller's process holds. A book of a thousand pages has about 3 million.
MAX_CHARACTERS = 50_000_000
_LIBRARIES = ("cssselect2", "lxml", "pypdfium2", "tinycss2", "webencodings")


def read(
    path: Path,
    kind: str,
    *,
    encoding: str | None = None,
    max_characters: int | None = None,
    use_ocr: bool = True,
    check: Callable[[], object] = lambda: None,
) -> Document:
    """See Context.read_document. `check` is called many times a second, and raises to end the work."""
    if path.stat().st_size == 0:
        raise PermanentError("the file is empty")
    if missing := [name for name in _LIBRARIES if not find_spec(name)]:
        raise PermanentError(f"{missing[0]} is not installed: pip install 'fanout-core[documents]'")
    if max_characters is not None and not 0 < max_characters <= MAX_CHARACTERS:
        raise PermanentError(f"max_characters must be from 1 to {MAX_CHARACTERS:,}")
    room = max_characters or MAX_CHARACTERS
    parts = bounded.stream(_parse, path.absolute(), kind, encoding, room, use_ocr and ocr.is_installed(), check=check)
    try:
        with closing(parts):
            document = next(parts)
            assert isinstance(document, Document)
            for page in parts:
                assert isinstance(page, Page)
                document.pages.append(replace(page, text=page.text[:room]))
                room -= len(page.text)
                if room < 0:
                    if max_characters is None:
                        raise PermanentError(f"the file holds more than {MAX_CHARACTERS:,} characters of text")
                    return replace(document, truncated=True)
    except InvalidInput as error:
        raise PermanentError(str(error)) from None
    return document


def _parse(path: Path, kind: str, encoding: str | None, room: int, has_ocr: bool) -> Iterator[Document | Page]:
    """A document with no pages yet, and then each page."""
    ocr.available = has_ocr
    if kind == ".pdf":
        from fanout_core.documents.pdf import read_pdf

        yield from read_pdf(path)
    elif kind in PICTURES:
        yield from ocr.read_picture(path)
    elif kind == ".docx":
        from fanout_core.documents.word import word_text

        yield from (Document([], 1), _only_page(*word_text(path)))
    else:
        from fanout_core.documents.encodings import declared_encoding, decoded
        from fanout_core.documents.web import html_text

        with path.open("rb") as file:
            # No encoding takes more than four bytes for a character.
            content = file.read() if kind in HTML else file.read(4 * room + 16)
            whole = not file.read(1)
        text, guess = decoded(content, (kind in HTML and declared_encoding(content)) or encoding, whole)
        yield Document([], 1, guessed_encoding=guess)
        yield _only_page(*html_text(text)) if kind in HTML else Page(None, text[: room + 1])


def _only_page(text: str, pictures: list[bytes]) -> Page:
    """A file that has next to no text beside its pictures is a wrapper for scans."""
    scans = ocr.read_embedded(pictures) if len(text) < ocr.CAPTION * len(pictures) else []
    return Page(None, "\n\n".join(filter(None, [text, *scans])), any(scans))
