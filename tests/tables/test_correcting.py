from concurrent.futures import ThreadPoolExecutor

import pytest

from fanout_core import InvalidInput, Item, NotFound
from tests.support.postgres import query
from tests.support.results import exported
from tests.watching.support import serving


def test_corrections_add_up_outlast_a_redo_and_can_be_taken_back(answered):
    task = answered({"a": {"n": 1, "m": 2}})
    task.correct("a", {"n": "5\0"})
    task.correct("a", {"m": None})
    task.redo(["a"])
    record = task.run(progress=False).item("a")
    assert (record.result, record.correction) == ({"n": 1, "m": 2}, {"n": "5\0", "m": None})
    assert record.corrected_result == {"n": "5\0", "m": None}
    assert task.rerun().item("a").correction == {}
    task.uncorrect("a", ["n"])
    assert task.item("a").correction == {"m": None}
    task.uncorrect("a")
    assert "corrected" not in exported(task, "csv")[0] and "correction" not in exported(task, "jsonl")[0]


def test_exports_and_comparisons_use_them_and_say_so(answered):
    task = answered(
        {"failed": "bad", "a": {"_columns": {"size": 1, "arm": "x"}}, "b": {"_columns": {"size": 2, "arm": "y"}}}
    )
    task.correct("failed", {"size": 30})
    task.correct("a", {"size": 10, "arm": None})
    rows = exported(task, "csv")
    assert [(row["size"], row["arm"], row["corrected"]) for row in rows] == [
        ("30", "", "size"),
        ("10", "", "size, arm"),
        ("2", "y", ""),
    ]
    assert "column.size" not in rows[0]
    line = exported(task, "jsonl")[1]
    assert (line["result"]["_columns"], line["correction"]) == ({"size": 10, "arm": None},) * 2
    assert line["handler_result"] == {"_columns": {"size": 1, "arm": "x"}}

    found = task.compare([{"key": "failed", "size": 30, "arm": ""}, {"key": "a", "size": 1, "arm": ""}])
    assert vars(found.columns["size"]) == {"same": 1, "total": 2, "unanswered": 0, "corrected": 2}
    assert [(m.key, m.column, m.value, m.corrected) for m in found.differences] == [
        ("a", "size", 10, True),
        ("failed", "arm", None, False),
    ]


def test_a_result_that_is_not_an_object_is_the_column_result(answered):
    task = answered({"a": 1, "b": "bad", "c": 3})
    task.correct("a", {"result": 10})
    task.correct("b", {"result": 20})
    assert [row["result"] for row in exported(task, "csv")] == ["10", "20", "3"]
    assert [row["result"] for row in exported(task, "jsonl")] == [10, 20, 3]


def test_any_column_will_do_while_no_result_has_one(answered):
    task = answered({"a": None})
    task.correct("a", {"n": 1})
    task.correct("a", {"m": 2})
    assert exported(task, "jsonl")[0]["result"] == {"n": 1, "m": 2}


def test_they_go_with_the_data_that_they_were_about(url, answered):
    task = answered({"a": {"n": 1}, "b": {"n": 2}})
    for key in "ab":
        task.correct(key, {"n": 0})
    assert task.add([Item("a", {"n": 5}), Item("b", {"n": 2})], changed="replace") == 1
    assert [record.corrected_result for record in task.run(progress=False).items()] == [{"n": 5}, {"n": 0}]
    task.delete()
    assert query(url, "SELECT key FROM fanout.item WHERE correction IS NOT NULL") == []
    with pytest.raises(NotFound):
        task.correct("b", {"n": 1})


def test_people_who_correct_at_once_lose_nothing(answered):
    task = answered({"a": dict.fromkeys("abcdefghijkl", 0)})
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: task.correct("a", {name: 1}), "abcdefghijkl"))
    assert task.item("a").correction == dict.fromkeys("abcdefghijkl", 1)


def test_bad_input_changes_nothing(answered):
    task = answered({"a": {"size": 1}})
    for values, fault in [
        ({"size": 2, "szie": 2}, "has the column 'szie'; they have 'size'"),
        ({}, "uncorrect takes them back"),
        ([1], "must be a dict"),
        ({"size": float("nan")}, "size is nan"),
        ({"size": "x" * 70_000}, "over the limit of 65,536"),
    ]:
        with pytest.raises(InvalidInput, match=fault):
            task.correct("a", values)
    with pytest.raises(NotFound, match="no item with the key 'z'"):
        task.correct("z", {"size": 2})
    assert task.item("a").correction == {}


def test_routes(guarded, answered):
    task = answered({"a": {"n": "x"}})
    path, new = f"/tasks/{task.id}", {"key": "a", "values": {"n": "y" * 50_000}}
    with serving(guarded) as api:
        api.headers["Authorization"] = f"Bearer {'r' * 32}"
        assert api.post(f"{path}/correct", json=new).status_code == 403
        assert api.post(f"{path}/uncorrect", json={"key": "a"}).status_code == 403
        api.headers["Authorization"] = f"Bearer {'w' * 32}"
        item = api.post(f"{path}/correct", json=new).json()
        assert (item["result"], item["correction"]) == ({"n": "x"}, new["values"])
        assert api.get(f"{path}/items", params={"q": "yyy"}).json()["items"][0]["correction"] == new["values"]
        assert api.post(f"{path}/correct", json=new | {"key": "z"}).status_code == 404
        assert "correction" not in api.post(f"{path}/uncorrect", json={"key": "a"}).json()
