"""Read a PDF, and decide for each page whether its own text says what it shows."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium

from fanout_core.documents import ocr
from fanout_core.documents.cells import Word, turned
from fanout_core.documents.columns import page_text
from fanout_core.documents.pdf_drawing import Box, Drawing, drawing_of
from fanout_core.documents.pdf_forms import annotations_of
from fanout_core.documents.pdf_words import PageWords
from fanout_core.documents.scans import merged, words_of
from fanout_core.documents.symbols import UNKNOWN
from fanout_core.documents.values import Document, Page
from fanout_core.model.errors import PermanentError

# Characters. A library's or a court's stamp on a scan has fewer.
_STAMP = 400
_A_PICTURE = "is a picture"
_FIGURE = re.compile(r"(\b(Figure|Fig\.|Abbildung|Abb\.|Figura)|[图圖]) ?\d", re.IGNORECASE)
_REFUSALS = {
    pdfium.raw.FPDF_ERR_PASSWORD: "the PDF is password-protected",
    pdfium.raw.FPDF_ERR_SECURITY: "the PDF is protected by an unsupported kind of encryption",
}


def read_pdf(path: Path) -> Iterator[Document | Page]:
    with opened(path) as pdf:
        yield Document([], len(pdf))
        for index in range(len(pdf)):
            with closing(pdf[index]) as page:
                yield _read_page(page, index + 1, pdf.formenv)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    # Given a path, PdfDocument blames a PDF with no pages on whatever error the previous file had.
    if not (handle := pdfium.raw.FPDF_LoadDocument(os.fsencode(path), None)):
        raise PermanentError(_REFUSALS.get(pdfium.raw.FPDF_GetLastError(), "the file is corrupt, or is not a PDF"))
    with pdfium.PdfDocument(handle) as pdf:
        if len(pdf) == 0:
            raise PermanentError("the PDF is empty: it has no pages")
        if pdf.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
            raise PermanentError("the PDF is an XFA form, whose pages only Adobe's programs draw: print it to a PDF")
        try:
            pdf.init_forms()
            yield pdf
        except pdfium.PdfiumError as error:
            raise PermanentError(f"the PDF is corrupt: {error}") from None


def _read_page(page: Any, number: int, form: Any) -> Page:
    drawing, frame = drawing_of(page), page.get_bbox()
    values, struck = annotations_of(page, form)
    with closing(page.get_textpage()) as text_page:
        words = PageWords(text_page, drawing, struck, frame).read()
    if not (reason := _why_ocr(page, words, drawing, frame)):
        return Page(number, page_text(words, values, drawing.bars), unread_picture=_has_figure(words, drawing, frame))
    ocr.require(f"page {number} {reason}")
    with closing(_rendered(page, drawing, only_a_picture=reason == _A_PICTURE)) as bitmap:
        to_page = pdfium.PdfPosConv(page, (0, 0, bitmap.width, bitmap.height, 0)).to_page
        lines = ocr.recognise(bitmap.to_pil())
        placed = ocr.placed(lines, bitmap.width, bitmap.height)
        seen = words_of([(text, [to_page(round(x), round(y)) for x, y in corners]) for text, corners in lines])
    together = merged(words, seen)
    if words and UNKNOWN not in "".join(word.text for word in words) and all(word.exact for word in together):
        return Page(number, page_text(words, values, drawing.bars))  # Its picture has no words.
    return Page(number, page_text(together or words, values), ocr=True, ocr_lines=placed)


def _why_ocr(page: Any, words: list[Word], drawing: Drawing, frame: Box) -> str | None:
    text = " ".join([word.text for word in words])
    # A few signs with no meaning, such as an equation's large brackets, are no reason.
    if (unknown := text.count(UNKNOWN)) and (unknown > 0.2 * len(text) or UNKNOWN * 4 in text):
        return "has text that is garbled"
    if len(text) >= _STAMP or (drawing.has_text_layer and len(text) >= 20):
        return None
    share = sum(_area(picture, frame) for picture in drawing.pictures) / (_area(frame, frame) or 1)
    if share > (0.8 if text else 0):
        return _A_PICTURE
    if _FIGURE.search(text):
        return None
    if share > (0.4 if len(text) >= ocr.CAPTION else 0.08) and not _is_colourful(page, share):
        return _A_PICTURE
    if len(text) < ocr.CAPTION and drawing.curves > (2000 if text else 30):
        return "is a drawing, which may be of letters"
    return None


def _is_colourful(page: Any, share: float) -> bool:
    """Whether the pictures, which take this share of the page, are in strong colours, as no sheet of paper is."""
    with closing(_bitmap(page, 32, 32)) as bitmap:
        pixels = bytes(bitmap.buffer)
    colours = (pixels[start : start + 3] for start in range(0, len(pixels), 4))
    return sum(max(colour) - min(colour) > 90 for colour in colours) > 0.5 * share * 32 * 32


def _has_figure(words: list[Word], drawing: Drawing, frame: Box) -> bool:
    """A picture with text all over it is a background, or has been read before."""
    large = [box for box in drawing.pictures if _area(box, frame) > 0.2 * _area(frame, frame)]
    points = [turned(word.left, word.y, -word.turn % 4) for word in words] if large else []
    return any(sum(box[0] < x < box[2] and box[1] < y < box[3] for x, y in points) < 5 for box in large)


def _rendered(page: Any, drawing: Drawing, *, only_a_picture: bool) -> Any:
    """A lone picture keeps its own pixels, however the page stretches it."""
    width, height = page.get_size()
    across = up = 300 / 72
    if only_a_picture and len(drawing.pictures) == 1 and not drawing.curves and min(drawing.pixels) > 0.1:
        across, up = drawing.pixels[:: -1 if page.get_rotation() % 180 else 1]
        if 1.5 < max(across, up) / min(across, up) < 2.5:  # A fax has half as many rows.
            across = up = max(across, up)
    width, height = width * across, height * up
    scale = min(1, ocr.SIDE * (1 if height < 3 * width else 4) / max(width, height, 1))
    return _bitmap(page, max(1, round(width * scale)), max(1, round(height * scale)))


def _bitmap(page: Any, width: int, height: int) -> Any:
    """Without the annotations, whose text is read apart."""
    bitmap = pdfium.PdfBitmap.new_native(width, height, pdfium.raw.FPDFBitmap_BGRx)
    bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
    pdfium.raw.FPDF_RenderPageBitmap(bitmap, page, 0, 0, width, height, 0, 0)
    return bitmap


def _area(box: Box, frame: Box) -> float:
    width, height = min(box[2], frame[2]) - max(box[0], frame[0]), min(box[3], frame[3]) - max(box[1], frame[1])
    return max(width, 0) * max(height, 0)
