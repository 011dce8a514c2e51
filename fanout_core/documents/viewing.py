"""Show a document to a person, a page at a time. The file is opened only in a parser's process."""

import io
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, TypeVar

from fanout_core.documents import ocr, passages, reading
from fanout_core.documents.passages import Span
from fanout_core.documents.values import PICTURES, Box
from fanout_core.files import bounded
from fanout_core.model.errors import InvalidInput, PermanentError

T = TypeVar("T")
Found = Literal["whole", "pieces"] | None

# Characters of a file with no pages: those that are shown at a time, and in all.
STRETCH, MOST_CHARACTERS = 20_000, 5_000_000
LONGEST_PASSAGE = 1000
_WIDTH, _HEIGHT = 1600, 8000  # Pixels that a page is fitted into.
_SHARE = 0.6  # Of a passage that is not found whole, so much must be on one page.
_GRID = 10_000


@dataclass
class View:
    """One page. A file with fixed pages has `boxes` to mark on its picture, and any other has `text`.

    The entries of `text` are by turns plain and marked. `scanned` says that pages with no text were passed over.
    """

    page: int
    page_count: int
    found: Found = None
    boxes: list[Box] = field(default_factory=list)
    text: list[str] | None = None
    scanned: bool = False


def view(path: Path, kind: str, page: int, passage: str, *, onward: bool, encoding: str | None = None) -> View:
    """That page with the passage marked or, if `onward`, the first from there on and round again that has it."""
    if kind == ".pdf":
        return _apart(_view_pdf, path, page, passage, onward)
    if kind in PICTURES:
        return _apart(_view_picture, path, page)
    document = reading.read(path, kind, encoding=encoding, max_characters=MOST_CHARACTERS, use_ocr=False)
    return view_text(document.text, page, passage, onward=onward)


def view_text(text: str, page: int, passage: str, *, onward: bool) -> View:
    def stretch(number: int) -> str:
        return text[(number - 1) * STRETCH : number * STRETCH]

    count = max(1, -(-len(text) // STRETCH))
    page, found, spans = _search(stretch, count, page, passage, onward)
    shown, cuts = stretch(page), [0]
    for edge in (edge for span in spans for edge in span):
        cuts.append(max(edge, cuts[-1]))
    return View(page, count, found, text=[shown[a:b] for a, b in zip(cuts, [*cuts[1:], len(shown)], strict=True)])


def picture(path: Path, kind: str, page: int) -> bytes:
    """A page of a PDF or of a picture, as a JPEG."""
    if kind != ".pdf" and kind not in PICTURES:
        raise PermanentError("only a PDF or a picture has pages to draw")
    return _apart(_draw, path, kind, page)


def _apart(work: Callable[..., Iterator[T]], path: Path, *arguments: Any) -> T:
    if not (find_spec("pypdfium2") and find_spec("PIL")):
        raise PermanentError("the server cannot draw pages: pip install 'fanout-core[documents]'")
    try:
        [value] = bounded.stream(work, path.absolute(), *arguments, check=lambda: None)
    except InvalidInput as error:
        raise PermanentError(str(error)) from None
    return value


def _search(
    text_of: Callable[[int], str], count: int, page: int, passage: str, onward: bool
) -> tuple[int, Found, list[Span]]:
    def whole(number: int) -> list[Span]:
        """A passage may begin on the page before, or end on the next."""
        before = text_of(number - 1)[-2 * LONGEST_PASSAGE :] if number > 1 else ""
        after = text_of(number + 1)[: 2 * LONGEST_PASSAGE] if number < count else ""
        own = text_of(number)
        spans = passages.whole(before + own + after, passage)
        inside = [(max(start - len(before), 0), min(end - len(before), len(own))) for start, end in spans]
        return [(start, end) for start, end in inside if start < end]

    page = (page - 1) % count + 1
    order = [*range(page, count + 1), *range(1, page)][: 0 if not passage else None if onward else 1]
    for number in order:
        if spans := whole(number):
            return number, "whole", spans
    for number in order:
        if spans := passages.pieces(text_of(number), passage, _SHARE):
            return number, "pieces", spans
    return page, None, []


def _view_pdf(path: Path, page: int, passage: str, onward: bool) -> Iterator[View]:
    import pypdfium2 as pdfium

    from fanout_core.documents.pdf import opened

    blank: set[int] = set()

    @lru_cache(4)
    def text_of(number: int) -> str:
        with closing(pdf[number - 1]) as sheet, closing(sheet.get_textpage()) as letters:
            text: str = letters.get_text_range()
            if len(text) != (count := letters.count_chars()):  # Then its places are not those of the letters.
                text = "".join(chr(min(pdfium.raw.FPDFText_GetUnicode(letters, at), 0x10FFFF)) for at in range(count))
        if not text.strip():
            blank.add(number)
        return text if number == len(pdf) else f"{text}\n"

    with opened(path) as pdf:
        page, found, spans = _search(text_of, len(pdf), page, passage, onward)
        shown = View(page, len(pdf), found, scanned=bool(blank))
        with closing(pdf[page - 1]) as sheet, closing(sheet.get_textpage()) as letters:
            placed = pdfium.PdfPosConv(sheet, (0, 0, _GRID, _GRID, 0)).to_bitmap
            for start, end in spans:
                for index in range(letters.count_rects(start, end - start)):
                    left, bottom, right, top = letters.get_rect(index)
                    shown.boxes.append(ocr.box_around([placed(left, top), placed(right, bottom)], _GRID, _GRID))
    yield shown


def _view_picture(path: Path, page: int) -> Iterator[View]:
    with ocr.opened(path) as image:
        count = ocr.page_count(image)
    yield View((page - 1) % count + 1, count, scanned=True)


def _draw(path: Path, kind: str, page: int) -> Iterator[bytes]:
    if kind == ".pdf":
        from fanout_core.documents.pdf import opened

        with opened(path) as pdf, closing(pdf[_index(page, len(pdf))]) as sheet:
            width, height = sheet.get_size()
            image = sheet.render(min(_WIDTH / width, _HEIGHT / height)).to_pil()
    else:
        with ocr.opened(path) as frames:
            frames.seek(_index(page, ocr.page_count(frames)))
            image = ocr.as_shown(frames)
        image.thumbnail((_WIDTH, _HEIGHT))
    image.convert("RGB").save(content := io.BytesIO(), "JPEG", quality=85)
    yield content.getvalue()


def _index(page: int, count: int) -> int:
    if page > count:
        raise PermanentError(f"the document's last page is {count:,}")
    return page - 1
