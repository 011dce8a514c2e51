"""Which pages need OCR, and what it reads. Few tests run it, since a page takes seconds."""

import base64
import math

import pytest
from PIL import Image
from reportlab.lib.utils import ImageReader

from fanout_core import PermanentError
from fanout_core.documents.columns import page_text
from fanout_core.documents.scans import merged, words_of
from tests.documents.making import garbled, pdf, picture, saved, scan, write
from tests.documents.word_files import make_docx, paragraph

LINE = "We enrolled 120 adults."
PROSE = [(60, 800 - 12 * row, "This line is part of a page that has plenty of text of its own.") for row in range(9)]
HALF = (60, 100, 480, 560)


def outlines(canvas):
    for x in range(60, 200, 20):
        path = canvas.beginPath()
        path.circle(x, 700, 6)
        canvas.drawPath(path, fill=1)


def docx_with(content, text=""):
    blip = '<w:p><w:drawing><a:blip xmlns:a="a" xmlns:r="r" r:embed="image"/></w:drawing></w:p>'
    return make_docx(paragraph(text) + blip, image=content)


def page_with(content):
    return f'<img src="data:image/png;base64,{base64.b64encode(content).decode()}">'


@pytest.mark.parametrize(
    ("kind", "make", "reason"),
    [
        (".pdf", lambda: pdf([(60, 700, "Cover")], scan(picture(LINE))), "page 2 is a picture"),
        (".pdf", lambda: pdf(scan(picture(LINE), "Downloaded from the library on 3 May. " * 3)), "page 1 is a picture"),
        (".pdf", lambda: pdf(scan(picture(LINE), "Appendix 4", HALF)), "page 1 is a picture"),
        (".pdf", lambda: garbled(LINE), "page 1 has text that is garbled"),
        (".pdf", lambda: pdf(outlines), "page 1 is a drawing"),
        (".JPG", lambda: saved(picture(LINE), "JPEG"), "the file is a picture"),
        (".docx", lambda: docx_with(saved(picture(LINE), "PNG")), "pictures and next to no text"),
        (".html", lambda: page_with(saved(picture(LINE), "PNG")), "pictures and next to no text"),
    ],
)
def test_without_ocr_a_document_that_needs_it_fails_and_names_the_extra(document_of, no_ocr, kind, make, reason):
    with pytest.raises(PermanentError, match=rf"{reason}.* pip install 'fanout-core\[ocr\]'"):
        document_of(kind, make())


def test_pages_that_have_their_own_text_need_no_ocr_and_say_if_a_picture_was_left(document_of, no_ocr):
    def illustrated(canvas):
        canvas.drawImage(ImageReader(picture(LINE)), *HALF)
        write(canvas, PROSE)

    def read_before(canvas):
        scan(picture(LINE))(canvas)
        canvas.drawString(60, 700, "An earlier OCR has left these words.", mode=3)

    figure, map_ = scan(picture(), "Figure 2. Deaths", HALF), scan(picture(paper="cyan"), "Finland", HALF)
    pages = document_of(".pdf", pdf([], PROSE, illustrated, read_before, figure, map_)).pages
    assert [page.unread_picture for page in pages] == [False, False, True, False, True, True]
    assert (pages[0].text, pages[3].text) == ("", "An earlier OCR has left these words.")
    assert "plenty" in document_of(".docx", docx_with(saved(picture(LINE), "PNG"), "plenty of text " * 10)).text


def test_a_corrupt_picture_fails_with_its_reason(document_of, with_ocr):
    for content in (b"no picture", saved(picture(LINE), "PNG")[:300]):
        with pytest.raises(PermanentError, match="the picture is corrupt"):
            document_of(".png", content)


def test_a_scanned_page_is_read_and_marked(document_of, with_ocr):
    pages = document_of(".pdf", pdf([(10, 50, "Cover")], scan(picture(LINE), "Exhibit 7"), size=(210, 60))).pages
    assert [(page.number, page.text, page.ocr) for page in pages] == [
        (1, "Cover", False),
        (2, f"{LINE}\nExhibit 7", True),
    ]


@pytest.mark.slow
def test_a_tiff_has_a_page_for_each_frame_whichever_way_up_it_is(document_of, with_ocr):
    rows = [[(15, "Arm"), (150, "Left"), (300, "Deaths")], [(15, "Drug"), (300, "19")], [(15, "Both"), (150, "27")]]
    upright = picture(*rows, size=(420, 130))
    others = [upright.rotate(180), upright.rotate(-90, expand=True)]
    pages = document_of(".tiff", saved(upright, "TIFF", save_all=True, append_images=others)).pages
    assert [(page.text, page.ocr) for page in pages] == [("Arm\tLeft\tDeaths\nDrug\t\t19\nBoth\t27\t", True)] * 3


@pytest.mark.slow
def test_a_transparent_picture_in_a_word_file_is_read(document_of, with_ocr):
    ink = Image.new("RGBA", (420, 120))
    ink.putalpha(picture(LINE).convert("L").point(lambda shade: 255 - shade))
    [page] = document_of(".docx", docx_with(saved(ink, "PNG"), "Letter")).pages
    assert (page.text, page.ocr) == (f"Letter\n\n{LINE}", True)


@pytest.mark.parametrize("degrees", [0, 3, -92, 180])
def test_scanned_columns_are_read_in_order_however_the_page_lay(degrees):
    def line(text, left, y, width):
        turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
        corners = [(left, y + 12), (left + width, y + 12), (left + width, y), (left, y)]
        return text, [((complex(*corner) * turn).real, (complex(*corner) * turn).imag) for corner in corners]

    lines = [line("title", 50, 800, 500), line("sum", 50, 600, 30), line("12", 500, 600, 20), line("end", 50, 640, 500)]
    lines += [line(f"{name}{row}", x, 760 - 14 * row, 240) for row in range(5) for name, x in (("a", 50), ("b", 310))]
    expected = ["title", *(f"{name}{row}" for name in "ab" for row in range(5)), "end", "sum\t12"]
    assert page_text(merged([], words_of(lines)), []).split("\n") == expected
