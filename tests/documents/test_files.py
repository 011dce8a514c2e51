"""Reading one document."""

import codecs
import io
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pypdf
import pytest

from fanout_core import PermanentError
from fanout_core.documents import Document, Page, reading
from fanout_core.files import bounded
from fanout_core.testing import call_handler
from fanout_workers import extract_documents, jobs, texts
from fanout_workers.samples import make_pdf, write_samples
from fanout_workers.texts import MAX_TEXT_BYTES
from tests.documents.making import pdf
from tests.documents.word_files import make_docx, paragraph

TEXT = "Größe: 12 €\nsecond line\n"


def read(path, encoding=None):
    return call_handler(extract_documents, str(path), params={"encoding": encoding}).result


@pytest.fixture
def parse(tmp_path):
    def parse(name, content, *encoding):
        (tmp_path / name).write_bytes(content)
        return read(tmp_path / name, *encoding)

    return parse


def encrypted(password):
    writer, content = pypdf.PdfWriter(clone_from=io.BytesIO(make_pdf(["Secret"]))), io.BytesIO()
    writer.encrypt(password, owner_password="owner")
    writer.write(content)
    return content.getvalue()


@pytest.mark.parametrize("name", ["a.pdf", "A.PDF", os.fsdecode(b"caf\xe9.pdf")])
def test_a_pdf_gives_its_pages_and_text(parse, name):
    document = parse(name, make_pdf(["Größe\n12 €", "Page two"]))
    assert document == {"pages": 2, "text": "Größe\n12 €\n\nPage two", "truncated": False}


def test_a_hyphen_at_the_end_of_a_line_is_kept(parse):
    assert parse("a.pdf", make_pdf(["Title\nit is well-\nknown"]))["text"] == "Title\nit is well-\nknown"


def test_blank_pages_succeed_and_say_so(parse):
    assert parse("a.pdf", make_pdf(["", ""])) == {
        "pages": 2,
        "text": "",
        "truncated": False,
        "note": "no text was found",
    }


def test_a_result_names_the_pages_that_need_a_look():
    pages = [Page(number, "Words", ocr=number in (2, 3, 4, 9), unread_picture=number == 5) for number in range(1, 10)]
    result = texts.Text.of(Document(pages, 9)).as_result()
    assert result["ocr_pages"] == [2, 3, 4, 9]
    assert result["note"] == "OCR read pages 2-4, 9; a large picture was not read on page 5"


def test_a_pdf_that_only_restricts_editing_is_read(parse):
    assert parse("a.pdf", encrypted(""))["text"] == "Secret"


def test_each_bad_file_fails_with_its_own_reason(parse):
    for name, content, reason in [
        ("a.pdf", encrypted("open sesame"), "password-protected"),
        ("a.pdf", make_pdf([]), "no pages"),
        ("a.pdf", b"<html>Not found</html>", "corrupt"),
        ("a.pdf", make_pdf(["Cut short"])[:200], "corrupt"),
        ("a.pdf", make_pdf(["One page"]).replace(b"/Count 1", b"/Count 2"), "corrupt"),
        ("a.pdf", b"", "empty"),
        ("a.txt", b"", "empty"),
        ("a.txt", codecs.BOM_UTF8, "empty"),
        ("a.txt", bytes(range(256)), "near byte 128: .* give its encoding"),
        ("a.txt", "no mark".encode("utf-16-le"), "NUL bytes"),
        ("a.docx", b"PK", "not a Word file"),
    ]:
        with pytest.raises(PermanentError, match=reason):
            parse(name, content)


@pytest.mark.parametrize(
    ("name", "make", "reason"), [("pipe.txt", os.mkfifo, "not a regular file"), ("a.xlsx", Path.touch, "end in one of")]
)
def test_what_is_no_document_is_not_opened(tmp_path, name, make, reason):
    make(tmp_path / name)
    with pytest.raises(PermanentError, match=reason):
        call_handler(extract_documents, str(tmp_path / name))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_the_same_however_it_was_saved(parse, encoding, newline):
    content = TEXT.replace("\n", newline).encode(encoding)
    assert parse("a.TXT", content) == {"pages": 1, "text": TEXT, "truncated": False}


def test_a_named_encoding_yields_to_a_byte_order_mark(parse):
    assert parse("a.md", TEXT.encode("cp1252"), "windows-1252")["text"] == TEXT
    assert parse("a.md", TEXT.encode("utf-16"), "windows-1252")["text"] == TEXT
    with pytest.raises(PermanentError, match="near byte 2"):
        parse("a.md", TEXT.encode("cp1252"), "utf-8")


def test_an_unknown_encoding_is_named(document_of):
    with pytest.raises(PermanentError, match="'klingon' is unknown"):
        document_of(".md", b"a", encoding="klingon")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Le café", "windows-1252"),
        ("5 µg at 37°C for £5", "windows-1252"),
        ("我们招募了一百二十名成年人", "gb18030"),
        ("Мы набрали сто двадцать взрослых", "windows-1251"),
        ("Do badania włączono sto dwadzieścia dorosłych osób, które wyraziły zgodę", "windows-1250"),
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a.html"])
def test_an_encoding_that_is_not_named_is_guessed_and_the_result_says_so(parse, name, text, encoding):
    result = parse(name, text.encode(encoding))
    assert (result["text"], result["note"]) == (text, f"the encoding was guessed to be {encoding}")


@pytest.mark.parametrize(
    ("character", "size", "encoding"), [("a", 1, "utf-16"), ("文", 6, "utf-8"), ("😀", 12, "utf-8")]
)
def test_long_text_is_cut_to_fit_a_result(parse, character, size, encoding):
    fits = character * (MAX_TEXT_BYTES // size)
    assert parse("a.txt", fits.encode(encoding)) == {"pages": 1, "text": fits, "truncated": False}
    for longer in (fits + character, fits * 5):
        document = parse("a.txt", longer.encode(encoding))
        assert (document["text"] == fits, document["truncated"]) == (True, True)
        assert len(json.dumps(document)) < 4 * 1024 * 1024


def test_a_cut_pdf_still_counts_every_page(parse, monkeypatch):
    for module in (jobs, texts):
        monkeypatch.setattr(module, "MAX_TEXT_BYTES", 9)
    document = parse("a.pdf", make_pdf(["One", "Two", "Three"]))
    assert (document["pages"], document["text"], document["truncated"]) == (3, "One\n\nTw", True)


@pytest.mark.slow
def test_threads_can_parse_at_once(tmp_path):
    def round_trip(number):
        path = tmp_path / f"{number}.pdf"
        path.write_bytes(make_pdf([f"Document {number}"] * 5))
        return read(path)["text"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(round_trip, range(200))) == ["\n\n".join([f"Document {n}"] * 5) for n in range(200)]


def test_a_missing_library_says_what_to_install(parse, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(PermanentError, match=r"pypdfium2 is not installed.*fanout-core\[documents\]"):
        parse("a.pdf", b"%PDF")


def test_a_file_that_unpacks_out_of_bounds_fails_alone(parse, monkeypatch):
    monkeypatch.setattr(bounded, "MEMORY", 120 * 2**20)
    long_page = pdf(lambda canvas: canvas.addLiteral("BT /F1 9 Tf 9 9 Td (hi) Tj ET\n" * 300_000))
    for name, content in [("a.docx", make_docx("<w:p/>" * 2_000_000)), ("a.pdf", long_page)]:
        with pytest.raises(PermanentError, match="takes more than 120 MiB of memory"):
            parse(name, content)
    assert parse("b.docx", make_docx(paragraph("Fine")))["text"] == "Fine"


def test_a_text_that_is_too_long_to_hold_is_never_cut_unasked(document_of, monkeypatch):
    monkeypatch.setattr(reading, "MAX_CHARACTERS", 5)
    with pytest.raises(PermanentError, match="more than 5 characters"):
        document_of(".txt", "123456")
    assert document_of(".txt", "123456", max_characters=5) == Document([Page(None, "12345")], 1, truncated=True)
    assert document_of(".txt", "12345", max_characters=5) == Document([Page(None, "12345")], 1)


def test_the_samples_hold_a_corrupt_file_a_table_a_form_and_a_scan(tmp_path, no_ocr):
    write_samples(tmp_path, scan=True)
    paths = {path.name: path for path in tmp_path.rglob("*.pdf")}
    for name, reason in [("corrupt.pdf", "corrupt"), ("receipt.pdf", "page 1 is a picture")]:
        with pytest.raises(PermanentError, match=reason):
            read(paths.pop(name))
    found = {name: read(path)["text"] for name, path in paths.items()}
    assert len(found) == 10
    assert found["0452.pdf"].startswith("Invoice 2025-0452\nDate: 2025-12-09\n")
    assert "Total due: €1,160.00" in found["0452.pdf"]
    assert found["form.pdf"].endswith("Supplier:\tLindqvist AB\nYearly fee:\t€1,200.00\nParts included:\t☒")
    assert found["table.pdf"].endswith("\tLost\tReturned\nSecond\t4,180\t\t12\nThird\t5,032\t3\t")
