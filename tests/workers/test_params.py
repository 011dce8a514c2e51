"""What the bundled jobs accept."""

import pytest

from fanout_core.model.errors import InvalidInput, PermanentError
from fanout_core.testing import ItemRun, call_handler
from fanout_workers import extract_documents
from fanout_workers.fields import WantedField
from fanout_workers.params import DocumentParams, SyntheticParams


@pytest.mark.parametrize("fields", ["title,due date", " title , due date, title,", ["title", "due date"]])
def test_fields_may_be_names(fields):
    assert DocumentParams(fields=fields).fields == [WantedField(name="title"), WantedField(name="due date")]


def test_fields_may_have_descriptions():
    assert DocumentParams(fields={"n": "sample size"}).fields == [WantedField(name="n", description="sample size")]


@pytest.mark.parametrize(
    "params",
    [
        *({"fields": bad} for bad in ("", " , ", [1], [["a"]], {"a": 1}, {"": "a"}, 5, '["a", "b"]')),
        {"fields": [f"field {number}" for number in range(101)]},
        {"fields": [{"name": "a"}, {"name": " a"}]},
        {"fields": [{"name": "a", "type": "colour"}]},
        {"fields": [{"name": "a", "type": "choice"}]},
        {"fields": [{"name": "a", "choices": ["b"]}]},
        {"folder": ""},
        {"folder": 2026},
        {"folder": "s3://id:hunter2@bucket/papers"},
        {"encoding": "klingon"},
        {"feilds": "title"},
    ],
)
def test_a_bad_document_param_is_named(params):
    with pytest.raises(InvalidInput, match=next(iter(params))) as caught:
        ItemRun(extract_documents, "a.txt", params=params)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        ("text", [("a", "a"), (12.5, "12.5")], []),
        ("number", [(12, 12), ("1,200", 1200), ("-0.5", -0.5), (" ", None)], ["1,5", "12 mg", True, "1e999", [1]]),
        ("yes_no", [(False, False), ("Yes", True)], ["perhaps", 1]),
        ("date", [("2024-02-29", "2024-02-29"), (2024, "2024")], ["2023-02-29", "2024-13", "01/02/2024"]),
        ("choice", [("trial", "Trial")], ["survey"]),
        ("list", [(["a", 1, None, ""], ["a", "1"]), ("a, b", ["a, b"])], []),
    ],
)
def test_an_answer_gets_its_fields_type_and_is_never_guessed(kind, right, wrong):
    field = WantedField(name="a", type=kind, choices=["Trial", "Cohort"] if kind == "choice" else [])
    assert repr([field.typed(said) for said, _ in right]) == repr([value for _, value in right])
    for said in wrong:
        with pytest.raises(ValueError):
            field.typed(said)


def test_an_item_is_a_path_or_has_one(tmp_path):
    (path := tmp_path / "a.txt").write_text("Words")
    for data in (str(path), {"path": str(path), "owner": 7}):
        assert call_handler(extract_documents, data).result["text"] == "Words"
    for bad in (None, 3, "", {}, {"path": ["a.pdf"]}):
        with pytest.raises(PermanentError, match="must be a path"):
            call_handler(extract_documents, bad)


def test_synthetic_numbers_may_be_strings():
    assert SyntheticParams.read({"count": "1e3", "seconds": " 0.5", "fail_rate": 1}) == SyntheticParams(1000, 0.5, 1)
    assert SyntheticParams.read({}) == SyntheticParams(100, 0, 0)


@pytest.mark.parametrize(
    "params",
    [
        *({"count": bad} for bad in (-1, 1.5, "many", "", None, True, [3], 10_000_001, 10**400)),
        *({"seconds": bad} for bad in (-1, "nan", "inf", "0,5")),
        {"fail_rate": 5},
        {"fail-rate": 0.1},
    ],
)
def test_a_bad_synthetic_param_is_named(params):
    with pytest.raises(PermanentError, match=f"param '?{next(iter(params))}"):
        SyntheticParams.read(params)


def test_fail_rate_picks_the_same_share_of_items_every_time():
    def failing(rate):
        return {key for key in map(str, range(10_000)) if SyntheticParams(0, 0, rate).fails(key)}

    assert (len(failing(0)), len(failing(1))) == (0, 10_000)
    assert 900 < len(failing(0.1)) < 1100
    assert failing(0.1) == failing(0.1) < failing(0.2)
