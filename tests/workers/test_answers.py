"""Parts, quotations, and the result that is made of them."""

import json
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanout_core.model.encoding import encode_result
from fanout_workers.params import DocumentParams
from fanout_workers.parts import split
from fanout_workers.quotations import Pages
from fanout_workers.results import Reading, build_result
from fanout_workers.texts import MAX_TEXT_BYTES, Text


def pdf(*pages):
    return Text(len(pages), "".join(pages), False, [0, *accumulate(map(len, pages[:-1]))])


def result(document, *said, **params):
    readings = [Reading(0, {"n": {"value": value, "quote": quote}}) for value, quote in said]
    return build_result(document, readings, DocumentParams(fields=[{"name": "n", "type": "number"}], **params))


@settings(deadline=None, max_examples=200)
@given(st.text("ab \n文😀", min_size=1, max_size=60), st.integers(1, 40), st.integers(1, 400), st.integers(12, 600))
def test_parts_cover_the_text_and_keep_their_bounds(piece, times, characters, size):
    text, covered, last = piece * times, 0, -1
    for start, part in split(text, characters, size):
        assert last < start <= covered and text[start : start + len(part)] == part
        assert 0 < len(part) <= characters and len(json.dumps(part)) - 2 <= size
        covered, last = max(covered, start + len(part)), start
    assert covered == len(text)


@pytest.mark.parametrize(
    ("quotation", "page"),
    [
        ("a randomised, well-known trial", 1),
        ('THE "first" COVID-19 wave', 1),
        ("120 adults", 1),
        ("it began in 2020", 1),
        ("…ran over two pages", 1),
        ("2.5 mg in weeks 10-20", 2),
        ("cohort - a small one", 2),
        ("12 adults", None),
        ("20 adults", None),
        ("5 mg", None),
        ("weeks 1020", None),
        ("fell to 3", None),
        ("a randomised trial", None),
        ("...", None),
    ],
)
def test_a_quotation_is_found_however_it_was_typeset_but_not_if_it_was_changed(quotation, page):
    document = pdf(
        "A random-\nised,  well-\nknown trial in the “ﬁrst” COVID-\n19 wave. "
        "It began in 2020. 120\u00a0adults ran over",
        "\n\ntwo pages, with 2.5 mg in weeks 10–\n20. The cohort—a small one—fell to −3.",
    )
    assert Pages(document).find(quotation, 0) == (page is not None, page)


@pytest.mark.parametrize(
    ("quotation", "found"),
    [
        *((each, True) for each in ("2 x 10^6 cells", "2 x 10⁶ cells", "10^-3 of CO2", "10⁻³ of CO₂", "fee is 25")),
        *(
            (each, False)
            for each in ("2 x 106 cells", "was 2 x 10", "6 cells", "103 of", "fee is 40", "struck out: 40")
        ),
    ],
)
def test_a_power_or_a_struck_number_verifies_no_other_number(quotation, found):
    document = pdf("It was 2 x 10^6 cells in 10⁻³ of CO_2. The fee is [struck out: 40] 25.")
    assert Pages(document).find(quotation, 0)[0] == found


def test_a_repeated_passage_gets_the_page_of_the_part_that_quoted_it():
    assert Pages(pdf("Same words.", "\n\nSame words.")).find("same words", 12) == (True, 2)


def test_a_value_whose_quotation_is_not_there_is_marked_and_yields_to_one_that_is():
    found = result(pdf("We saw 80."), (120, "We saw 120."), (80, "We saw 80."), (80.0, None), quotations=True)
    assert found["fields"] == {"n": 80}
    assert [(answer["value"], answer["verified"]) for answer in found["answers"]["n"]] == [(80, True), (120, False)]
    assert found["_columns"]["n (check)"] == (
        "the parts disagree: 80 (page 1), 120 (part 1); the quotation for 120 is not in the document"
    )
    assert result(pdf("a"), (1, None), quotations=True)["warnings"] == {"n": "the quotation for 1 is missing"}


def test_a_document_that_was_not_read_whole_is_marked_in_the_spreadsheet():
    assert "no text was found" in result(pdf(""))["_columns"]["to check"]
    assert "was cut" in result(Text(1, "a", True), (1, None))["_columns"]["to check"]


def test_the_text_gives_way_to_the_answers():
    said = [(number, "q" * 100_000) for number in range(12)]
    found = result(Text(1, "a" * MAX_TEXT_BYTES, False), *said, quotations=True)
    encode_result(found, "the result")
    assert (found["truncated"], found["llm_truncated"], len(found["answers"]["n"])) == (True, False, 12)
