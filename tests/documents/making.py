"""PDFs and pictures, drawn piece by piece."""

import io

from PIL import Image, ImageDraw, ImageFont
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas


def pdf(*pages, size=(595, 842)):
    """Each page is a function that draws on a canvas, or a list of `(x, y, text)` in the order in which to write."""
    content = io.BytesIO()
    canvas = Canvas(content, size)
    for page in pages:
        canvas.setFont("Helvetica", 10)
        page(canvas) if callable(page) else write(canvas, page)
        canvas.showPage()
    canvas.save()
    return content.getvalue()


def write(canvas, pieces):
    for x, y, text in pieces:
        canvas.drawString(x, y, text)


def picture(*lines, size=(420, 120), paper="white"):
    """Each line is a text, or a list of `(x, text)`."""
    image = Image.new("RGB", size, paper)
    for row, line in enumerate(lines):
        for x, text in [(15, line)] if isinstance(line, str) else line:
            ImageDraw.Draw(image).text((x, 15 + 34 * row), text, "black", ImageFont.load_default(22))
    return image


def saved(image, format, **options):
    image.save(content := io.BytesIO(), format, **options)
    return content.getvalue()


def scan(image, stamp="", box=None):
    """A page that is a picture, with a line of text of its own."""

    def draw(canvas):
        canvas.drawImage(ImageReader(image), *(box or (0, 0, *canvas._pagesize)))
        canvas.drawString(10, 5, stamp)

    return draw


def garbled(text, shift=29):
    """A page whose font gives numbers for its letters, and no way to tell which letters they are."""
    codes = "".join(f"{ord(letter) - shift:04X}" for letter in text)
    stream = f"BT /F 14 Tf 60 760 Td <{codes}> Tj ET"
    return (
        "%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        "3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Contents 4 0 R/Resources<</Font<</F<</Type/Font"
        "/Subtype/Type0/BaseFont/Sans/Encoding/Identity-H/DescendantFonts[<</Type/Font/Subtype/CIDFontType2"
        "/BaseFont/Sans/DW 600/CIDSystemInfo<</Registry(Adobe)/Ordering(Identity)/Supplement 0>>>>]>>>>>>>>endobj\n"
        f"4 0 obj<</Length {len(stream)}>>stream\n{stream}\nendstream endobj\ntrailer<</Root 1 0 R>>"
    ).encode()
