"""The small office archive that `fanout demo` reads."""

import textwrap
import zlib
from collections.abc import Iterable
from pathlib import Path

from .extras import documents_extra

# An A4 page with margins of an inch, in points.
_WIDTH, _HEIGHT, _MARGIN = 595, 842, 72
_TITLE_SIZE, _BODY_SIZE, _LINE_HEIGHT = 16, 11, 18
# So many characters of body text fit between the margins.
_WRAPPER = textwrap.TextWrapper(85, expand_tabs=False, replace_whitespace=False)
_FONT = "<</Type/Font/Subtype/Type1/BaseFont/{}/Encoding/WinAnsiEncoding>>"
_COLUMN_WIDTH = 120
_RECEIPT = "Receipt 5120\n4 ink cartridges\nTotal paid: €96.40"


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


# Each document is a list of pages, as make_pdf takes them.
_DOCUMENTS = {
    "contracts/lease.pdf": [
        "Lease of storage unit 14\nThe landlord lets the unit to the tenant for 24 months from 1 March 2025, "
        "at a rent of €640.00 a month, due on the first working day.",
        "Ending the lease\nEither party may end the lease with three months' notice in writing.",
    ],
    "contracts/form.pdf": ["Maintenance order\nSupplier:\t=Lindqvist AB\nYearly fee:\t=€1,200.00\nParts included:\t=X"],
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
    "reports/table.pdf": ["Documents\nQuarter\tReceived\tLost\tReturned\nSecond\t4,180\t\t12\nThird\t5,032\t3"],
}


def write_samples(folder: Path, *, scan: bool = False) -> None:
    """Write twelve PDFs under `folder`, with a form, a table and `corrupt.pdf`. With `scan`, the receipt needs OCR."""
    with documents_extra():
        import pypdfium2 as pdfium

    files = {name: make_pdf(pages) for name, pages in _DOCUMENTS.items()}
    files["scans/receipt.pdf"] = make_pdf([_RECEIPT])
    if scan:
        with pdfium.PdfDocument(files["scans/receipt.pdf"]) as pdf:
            picture = pdf[0].render(2, crop=(50, _HEIGHT - 125, _WIDTH - 250, 40), grayscale=True)
            files["scans/receipt.pdf"] = _scan(bytes(picture.buffer), picture.stride, picture.height)
    # A download that broke off.
    files["scans/corrupt.pdf"] = files["reports/q3.pdf"][:200]
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def make_pdf(pages: Iterable[str]) -> bytes:
    """A PDF with a page for each string, in Western European letters. Its first line is its heading.

    Tabs part a table's cells. A cell that starts with = is a form's field, and =X is a ticked box.
    """
    pdf = _Pdf()
    for text in pages:
        lines = [line for each in text.split("\n") for line in _WRAPPER.wrap(each) or [""]]
        content, fields = [], []
        for row, line in enumerate(lines):
            for column, cell in enumerate(line.split("\t")):
                x, y = _MARGIN + column * _COLUMN_WIDTH, _HEIGHT - _MARGIN - row * _LINE_HEIGHT
                if column and cell.startswith("="):
                    fields.append(pdf.field(cell[1:], x, y))
                else:
                    font = f"/Body {_BODY_SIZE}" if row else f"/Title {_TITLE_SIZE}"
                    content.append(f"BT {font} Tf {x} {y} Td <{cell.encode('cp1252', 'replace').hex()}> Tj ET")
        fonts = f"/Font<</Body{_FONT.format('Helvetica')}/Title{_FONT.format('Helvetica-Bold')}>>"
        pdf.page(_WIDTH, _HEIGHT, "\n".join(content), fonts, fields)
    return pdf.content()


def _scan(greys: bytes, width: int, height: int) -> bytes:
    pdf = _Pdf()
    image = pdf.stream(greys, f"/Subtype/Image/Width {width}/Height {height}/ColorSpace/DeviceGray/BitsPerComponent 8")
    pdf.page(width, height, f"{width} 0 0 {height} 0 0 cm /Scan Do", f"/XObject<</Scan {image}>>", [])
    return pdf.content()


class _Pdf:
    """Written by hand, since PDFium cannot make a form."""

    def __init__(self) -> None:
        self._objects = [b"", b""]  # The catalogue and the list of pages, which are known last.
        self._pages: list[str] = []
        self._fields: list[str] = []

    def _add(self, body: bytes) -> str:
        self._objects.append(body)
        return f"{len(self._objects)} 0 R"

    def stream(self, data: bytes, entries: str = "") -> str:
        packed = zlib.compress(data)
        return self._add(
            f"<<{entries}/Filter/FlateDecode/Length {len(packed)}>>stream\n".encode() + packed + b"\nendstream"
        )

    def field(self, value: str, x: int, y: int) -> str:
        if value == "X":
            cross = self.stream(b"0 0 m 14 14 l 0 14 m 14 0 l S", "/Subtype/Form/BBox[0 0 14 14]")
            width, entries = 14, f"/FT/Btn/V/Yes/AS/Yes/AP<</N<</Yes {cross}>>>>"
        else:
            width, entries = _COLUMN_WIDTH, f"/FT/Tx/V<FEFF{value.encode('utf-16-be').hex()}>/DA(/Helv 11 Tf 0 g)"
        place = f"/F 4/T(field {len(self._fields)})/Rect[{x} {y - 3} {x + width} {y + 11}]"
        self._fields.append(self._add(f"<</Type/Annot/Subtype/Widget{place}{entries}>>".encode()))
        return self._fields[-1]

    def page(self, width: int, height: int, content: str, resources: str, fields: list[str]) -> None:
        entries = f"/Contents {self.stream(content.encode())}/Resources<<{resources}>>/Annots[{' '.join(fields)}]"
        self._pages.append(self._add(f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 {width} {height}]{entries}>>".encode()))

    def content(self) -> bytes:
        form = f"/AcroForm<</NeedAppearances true/Fields[{' '.join(self._fields)}]>>" if self._fields else ""
        self._objects[0] = f"<</Type/Catalog/Pages 2 0 R{form}>>".encode()
        self._objects[1] = f"<</Type/Pages/Count {len(self._pages)}/Kids[{' '.join(self._pages)}]>>".encode()
        size = len(self._objects) + 1
        pdf, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % size
        for number, body in enumerate(self._objects, 1):
            table += b"%010d 00000 n \n" % len(pdf)
            pdf += b"%d 0 obj\n%s\nendobj\n" % (number, body)
        return pdf + table + b"trailer<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF" % (size, len(pdf))
