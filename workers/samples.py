"""The small office archive that `fanout demo` reads."""

import ctypes
import io
import textwrap
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from .extras import documents_extra
from .parsing import PDFIUM_LOCK

# An A4 page with margins of an inch, in points.
_WIDTH, _HEIGHT, _MARGIN = 595, 842, 72
_TITLE_SIZE, _BODY_SIZE, _LINE_HEIGHT = 16, 11, 18
# The characters of body text that fit between the margins.
_LINE_LENGTH = 85


def _invoice(number: str, date: str, goods: str, count: int, price: int) -> list[str]:
    return [
        f"Invoice {number}\nDate: {date}\nBill to: Facilities, Building 2\n\n{count} × {goods} at €{price}.00\n"
        f"Total due: €{count * price:,}.00\n\nPlease pay within 30 days, quoting the invoice number."
    ]


def _report(quarter: int, received: int, days: float, outlook: str) -> list[str]:
    return [
        f"Archive report, quarter {quarter} of 2025\nThe archive received {received:,} documents in this quarter. "
        f"On average a document could be found by search {days} days after it arrived.",
        f"Outlook\n{outlook}",
    ]


# Each document is a list of pages, and a page's first line is its heading.
_DOCUMENTS = {
    "contracts/lease.pdf": [
        "Lease of storage unit 14\nThe landlord lets the unit to the tenant for 24 months from 1 March 2025, "
        "at a rent of €640.00 a month, due on the first working day.",
        "Ending the lease\nEither party may end the lease with three months' notice in writing.",
    ],
    "contracts/maintenance.pdf": [
        "Scanner maintenance agreement\nThe supplier services both scanners twice a year and answers a fault "
        "within one working day. The fee is €1,200.00 a year, parts included."
    ],
    "invoices/2025/0417.pdf": _invoice("2025-0417", "2025-11-03", "archive box", 120, 3),
    "invoices/2025/0452.pdf": _invoice("2025-0452", "2025-12-09", "steel shelf", 8, 145),
    "invoices/2026/0008.pdf": _invoice("2026-0008", "2026-01-12", "scanner roller kit", 2, 89),
    "invoices/2026/0031.pdf": _invoice("2026-0031", "2026-02-02", "dehumidifier", 3, 410),
    "minutes/2026-01 planning.pdf": [
        "Planning meeting, 15 January 2026\nAgreed: invoices are scanned on the day that they arrive.\n"
        "Agreed: paper copies are kept for ten years.\nOpen: whether old scans should go through OCR."
    ],
    "reports/q2.pdf": _report(2, 4180, 6.5, "A second scanner arrives in July and should halve the wait."),
    "reports/q3.pdf": _report(3, 5032, 3.1, "The shelves are 90% full, so more must be ordered before winter."),
    "reports/q4.pdf": _report(4, 6411, 2.4, "Next year the backlog from before 2020 will be indexed."),
}


def write_samples(folder: Path) -> None:
    """Write twelve PDFs under `folder`: ten with text, a scan with none, and `corrupt.pdf`."""
    files = {name: make_pdf(pages) for name, pages in _DOCUMENTS.items()}
    files["scans/receipt.pdf"] = make_pdf([None])
    # A download that broke off.
    files["scans/corrupt.pdf"] = files["reports/q4.pdf"][:200]
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def make_pdf(pages: Iterable[str | None]) -> bytes:
    """A PDF with a page for each string, in Western European letters. None makes a page that is only a picture."""
    with documents_extra():
        import pypdfium2 as pdfium

    content = io.BytesIO()
    with PDFIUM_LOCK, pdfium.PdfDocument.new() as pdf:
        for text in pages:
            with closing(pdf.new_page(_WIDTH, _HEIGHT)) as page:
                if text is None:
                    _draw_picture(pdfium, pdf, page)
                else:
                    _draw_text(pdfium.raw, pdf, page, text)
                page.gen_content()
        pdf.save(content)
    return content.getvalue()


def _draw_text(raw: Any, pdf: Any, page: Any, text: str) -> None:
    lines = [line for paragraph in text.split("\n") for line in textwrap.wrap(paragraph, _LINE_LENGTH) or [""]]
    for row, line in enumerate(lines):
        if not line:
            continue
        font, size = (b"Helvetica", _BODY_SIZE) if row else (b"Helvetica-Bold", _TITLE_SIZE)
        shape = raw.FPDFPageObj_NewTextObj(pdf, font, size)
        characters = ctypes.create_string_buffer(f"{line}\0".encode("utf-16-le"))
        raw.FPDFText_SetText(shape, ctypes.cast(characters, raw.FPDF_WIDESTRING))
        raw.FPDFPageObj_Transform(shape, 1, 0, 0, 1, _MARGIN, _HEIGHT - _MARGIN - row * _LINE_HEIGHT)
        raw.FPDFPage_InsertObject(page, shape)


def _draw_picture(pdfium: Any, pdf: Any, page: Any) -> None:
    """Grey lines on off-white paper, like a receipt scanned too coarsely to read."""
    with closing(pdfium.PdfBitmap.new_native(60, 84, pdfium.raw.FPDFBitmap_BGR)) as bitmap:
        bitmap.fill_rect((245, 243, 236, 255), 0, 0, 60, 84)
        for top in range(8, 60, 4):
            bitmap.fill_rect((120, 120, 120, 255), 8, top, 20 + top * 7 % 24, 1)
        image = pdfium.PdfImage.new(pdf)
        image.set_bitmap(bitmap)
        image.set_matrix(pdfium.PdfMatrix().scale(_WIDTH, _HEIGHT))
        page.insert_obj(image)
