import pytest

from fanout_core.model.errors import InvalidInput
from tests.files.test_reading_text import data, items

MAIN = {
    "title": "Bees in winter",
    "authors": ["Müller, Ann", "River, Bo"],
    "year": "2021",
    "journal": "Apis",
    "abstract": "We watched them, and 50% slept.",
    "doi": "10.1000/a_b",
}
RIS = (
    "TY  - JOUR\nAU  - Müller, Ann\nAU  - River, Bo\nTI  - Bees in winter\nT2  - Apis\nPY  - 2021\n"
    "AB  - We watched them,\nand 50% slept.\nDO  - 10.1000/a_b\nER  - \n\n"
)
EXPORTS = {
    "a.ris": RIS,
    "ovid.ris": "1.\nTY  - JOUR\nA1  - Müller, Ann\nA1  - River, Bo\nT1  - Bees in winter\nJF  - Apis\nY1  - 2021//\n"
    "N2  - We watched them, and 50% slept.\nDO  - 10.1000/a_b\nER  -\nLink to the full text\n",
    "a.nbib": "PMID- 1\nDP  - 2021 Mar\nTI  - Bees in\n      winter\nLID - S01 [pii]\nAB  - We watched them,\n"
    "      and 50% slept.\nFAU - Müller, Ann\nAU  - Müller A\nAD  - One\n      place\nFAU - River, Bo\nAD  - Two\n"
    "      places\nJT  - Apis\nAID - 10.1000/a_b [doi]\n\n",
    "a.ciw": "FN Web of Science\nVR 1.0\nPT J\nAU Müller, Ann\n   River, Bo\nTI Bees in\n   winter\nSO Apis\n"
    "AB We watched them, and 50% slept.\nPY 2021\nDI 10.1000/a_b\nER\n\nEF\n",
    "a.enw": "%0 Journal Article\n%A Müller, Ann\n%A River, Bo\n%T Bees in winter\n%J Apis\n%D 2021\n"
    "%X We watched them, and 50% slept.\n%R 10.1000/a_b\n\n",
    "refworks.txt": "RT Journal Article\nA1 Müller, Ann\nA1 River, Bo\nT1 Bees in winter\nJF Apis\nYR 2021\n"
    "AB We watched them, and 50% slept.\nDO 10.1000/a_b\n\n",
    "a.bib": '% Mine\n@string{ap = "Ap"}\n@Article{k,\n\tTitle = {{Bees} in\n winter},\n\tjournal = ap # "is",\n'
    '\tauthor = {M{\\"u}ller, Ann and River, Bo}, year = 2021,\n\tdoi = {10.1000/a\\_b},\n'
    "\tabstract = {We \\emph{watched} them, and 50% slept.}\n}\n",
}


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize("saved", ["as it is", "as text", "with no name", "on Windows", "from a web page"])
def test_every_format_gives_the_same_main_fields(name, saved):
    content = EXPORTS[name] * 2
    if saved == "on Windows":
        content = content.replace("\n", "\r\n").encode("cp1252")
    if saved == "from a web page":
        content = content.replace("  - ", "\xa0\xa0–\xa0")
    found = data({"as text": "a.txt", "with no name": "a"}.get(saved, name), content)
    assert [dict(list(record.items())[:6]) for record in found] == [MAIN, MAIN]


def test_no_field_is_lost():
    [record] = data("a.ris", "TY  - JOUR\nAD  - One\nAD  - Two\nKW  - bees\nmoths\nZZ  - odd\nUR  - a;b\nER  - \n")
    assert record == dict.fromkeys(MAIN, "") | {
        "authors": [],
        "type_of_reference": "JOUR",
        "author_address": "One; Two",
        "keywords": ["bees", "moths"],
        "ZZ": "odd",
        "urls": "a;b",
    }
    [record] = data("a.nbib", EXPORTS["a.nbib"])
    assert (record["pmid"], record["date"], record["author_address"]) == ("1", "2021 Mar", "One place; Two places")


def test_keys_and_origins():
    found = items("a.ris", RIS + RIS.replace("a_b", "c"), key_column="DOI")
    assert [(item.key, item.origin) for item in found] == [
        ("10.1000/a_b", "a.ris, line 1"),
        ("10.1000/c", "a.ris, line 12"),
    ]


def test_pasted_references_with_tabs_are_not_cells():
    assert data("pasted", "@book{k,\n\ttitle = {Bees}\n}", format="cells")[0]["title"] == "Bees"


@pytest.mark.parametrize(
    ("latex", "text"),
    [
        (r"p {\textless} 0.05 \& ~5 \textmu g", "p < 0.05 & ~5 µg"),
        (r"$10^{-3}$ of {\it E. coli}", "$10^{-3}$ of E. coli"),
        (r"10\textsuperscript{6} cells", "10^6 cells"),
        (r"\mine 5", r"\mine 5"),
        (r"US\$ 5, or $6 for {\'E}ve", "US$ 5, or $6 for Éve"),
    ],
)
def test_latex_keeps_its_meaning(latex, text):
    assert data("a.bib", f"@misc{{k, title = {{{latex}}}}}")[0]["title"] == text


def test_a_company_is_one_author():
    assert data("a.bib", "@misc{k, author = {{Bees and Sons} and Li}}")[0]["authors"] == ["Bees and Sons", "Li"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.ris", RIS + RIS[:40], "line 12: the record has no ER"),
        ("a.ris", RIS.replace("ER  - \n", "") + RIS, "line 1: the record has no ER"),
        ("a.ris", RIS + RIS[11:], "line 12: .*outside any record"),
        ("a.ris", RIS[11:] + RIS, "line 1: .*outside any record"),
        ("a.ris", RIS + "@book{k, title={x}}", "line 12: references in another format"),
        ("a.ris", "Please sign in", "no record of RIS"),
        ("a.bib", "@book{a, title={x}}\n@book{b, title={x\n@book{c, title={x}}", "line 2: .*lacks a brace"),
        ("a.bib", "@book{a, title={x}, title={y}}", "line 1: .*a field twice"),
    ],
)
def test_a_damaged_record_is_never_passed_over(name, content, message):
    with pytest.raises(InvalidInput, match=message):
        data(name, content)
