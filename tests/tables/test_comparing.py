import json
from datetime import date

import openpyxl
import pytest

from fanout_core import Difference, InvalidInput, files
from tests.watching.support import serving

RESULTS = {
    "a": {"n": 120, "day": "2024-03-05", "why": "x"},
    "b": {"n": 7, "day": None, "why": "y"},
    "c": "bad",
    "only": {"n": 1},
}
KNOWN = "id,N,day,notes\nc,,,\nlacked,,,\na,120.0,5 March 2024,seen\nb,8,,\n"


def scores(found):
    return {name: (score.same, score.total) for name, score in found.columns.items()}


@pytest.fixture
def known(tmp_path):
    (path := tmp_path / "known.csv").write_text(KNOWN)
    return path


def test_a_failed_or_missing_item_is_a_miss_even_where_nothing_is_expected(answered, known):
    found = answered(RESULTS).compare(known, key_column="id")
    assert scores(found) == {"n": (1, 4), "day": (2, 4)}
    assert found.differences == [
        Difference("b", "n", 7, "8"),
        Difference("c", "n", None, "", "failed"),
        Difference("c", "day", None, "", "failed"),
        Difference("lacked", "n", None, "", "missing"),
        Difference("lacked", "day", None, "", "missing"),
    ]
    assert (found.missing, found.extra, found.ignored) == (["lacked"], ["only"], ["notes"])
    assert (found.differences[-1].column, len(found.differences[1:3])) == ("day", 2)
    assert str(found).splitlines()[:2] == [
        "column  same  total  agreement  unanswered",
        "n       1     4      25%        2",
    ]
    assert "Columns that no result has, not compared: notes" in str(found)


def test_a_task_with_no_result_scores_nothing(answered):
    found = answered({"a": "bad"}).compare([{"key": "a", "n": None}])
    assert scores(found) == {"n": (0, 1)}


def test_two_tasks(answered):
    first = answered({"a": {"n": 1}, "b": {"n": 2}, "c": "bad", "d": "bad"})
    second = answered({"d": "bad", "c": {"n": None}, "b": {"n": 3}, "a": {"n": "1"}})
    found = second.compare(first)
    assert scores(found) == {"n": (1, 4)}
    assert [(miss.key, miss.reason) for miss in found.differences] == [
        ("b", "differs"),
        ("c", "unknown"),
        ("d", "failed"),
    ]
    assert scores(answered({"a": 5, "b": "x"}).compare(answered({"a": 5.0, "b": "y"}))) == {"result": (1, 2)}


def test_items_outside_a_sample_are_misses(answered):
    found = answered({str(n): n for n in range(10)}, sample=2).compare(range(10))
    assert scores(found) == {"result": (2, 10)}
    assert {miss.reason for miss in found.differences} == {"unfinished"}


@pytest.mark.parametrize("ending", ["csv", "xlsx", "jsonl"])
def test_a_task_agrees_with_its_own_export(answered, tmp_path, ending):
    result = {"state": "Ohio", "list": [1, "a"], "ok": True, "f": "=1+1", "x": 0.1, "_columns": {"day": "2024-03-05"}}
    task = answered({"-a": result, "b": result | {"ok": False}})
    task.correct("b", {"x": 2})
    files.write_results(task.items, path := tmp_path / f"out.{ending}")
    assert scores(task.compare(path)) == dict.fromkeys(["state", "list", "ok", "f", "x", "day"], (2, 2))


def test_a_workbook_and_the_order_of_day_and_month(answered, tmp_path):
    book = openpyxl.Workbook()
    for row in (
        ["id", "day", "us", "eu"],
        [1, date(2024, 3, 5), "3/5/2024", "3/5/2024"],
        [2, None, "1/31/2024", "31/1/2024"],
    ):
        book.active.append(row)
    book.save(path := tmp_path / "known.xlsx")
    task = answered(
        {"1": dict.fromkeys(["day", "us", "eu"], "2024-03-05"), "2": dict.fromkeys(["us", "eu"], "2024-01-31")}
    )
    assert scores(task.compare(str(path), key_column="id")) == {"day": (2, 2), "us": (2, 2), "eu": (1, 2)}
    assert scores(task.compare(path, key_column="id", columns=["eu"])) == {"eu": (1, 2)}


def test_bad_input_names_its_cause(answered, known):
    task = answered(RESULTS)
    for other, options, fault in [
        (known, {}, "no key is on both sides.*name the key column"),
        (known, {"key_column": "pmid"}, "no key column"),
        (known, {"key_column": "id", "columns": ["why"]}, "do not both have 'why'"),
        ("nowhere.csv", {}, "cannot read nowhere.csv"),
        ([{"key": "a", "m": 1}], {}, "no column to compare: the results have 'n', 'day', 'why'"),
        ([{"key": "a", "n": 1}] * 2, {}, "'a' occurs twice"),
        ([], {}, "no answers"),
        (5, {}, "takes a task, a frame"),
    ]:
        with pytest.raises(InvalidInput, match=fault):
            task.compare(other, **options)


def test_it_shows_users_text_as_text(answered):
    found = answered({"<b>": {"n": "<script>\x1b[2J"}}).compare([{"key": "<b>", "n": 1}, {"key": "<i>"}])
    assert "\x1b" not in str(found)
    assert "&lt;script&gt;" in found._repr_html_() and "<i>" not in found._repr_html_()


def test_a_rerun_names_its_first_task(answered):
    first = answered({"a": 1})
    second = first.rerun()
    assert [task.status().rerun_of for task in (first, second, second.rerun())] == [None, first.id, second.id]


def test_routes(guarded, answered):
    task, other = answered(RESULTS), answered({"a": {"n": 5}})
    with serving(guarded) as api:
        api.headers["Authorization"] = f"Bearer {'r' * 32}"
        path, form = f"/tasks/{task.id}/compare", {"files": {"file": ("k.csv", KNOWN)}, "data": {"key_column": "id"}}
        found = api.post(path, params={"offset": 1, "limit": 1}, **form).json()
        assert found["columns"]["n"] == {"same": 1, "total": 4, "unanswered": 2, "corrected": 0}
        assert ([miss["key"] for miss in found["differences"]], found["difference_count"]) == (["c"], 5)
        assert (found["missing"], found["extra"], found["ignored"]) == (["lacked"], ["only"], ["notes"])
        assert api.get(path, params={"other": other.id}).json()["differences"] == [vars(Difference("a", "n", 120, 5))]
        assert api.get(path, params={"other": "999"}).status_code == 404
        assert api.post(path, files={"file": ("k.csv", KNOWN)}).status_code == 422
        del api.headers["Authorization"]
        assert api.post(path, **form).status_code == 401


@pytest.mark.slow
def test_commands(answered, fleet, known):
    task = answered(RESULTS)
    assert (
        fleet.run("correct", task.id, "b", "n=8", "why=12").stdout == 'Item b has the correction {"n":8,"why":"12"}\n'
    )
    assert "n       2     4      50%" in fleet.run("compare", task.id, known, "--key-column", "id").stdout
    assert fleet.run("uncorrect", task.id, "b").stdout == "Item b has no correction\n"
    first, *misses = map(
        json.loads, fleet.run("compare", task.id, task.id, "--column", "n", "--json").stdout.splitlines()
    )
    assert (first["columns"]["n"]["same"], [miss["key"] for miss in misses]) == (3, ["c"])
