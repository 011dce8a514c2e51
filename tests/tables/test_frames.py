import asyncio
import csv
import io
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy
import pandas
import polars
import polars.testing
import pyarrow
import pytest

from fanout_core import InvalidInput, Item, files
from fanout_core.testing import call_handler

ROWS = {
    "id": ["b", "a", "c"],
    "n": [2**60 + 1, None, 3],
    "x": [0.1, None, 2.0],
    "ok": [True, None, False],
    "text": ['5% "é"\n', None, ""],
    "day": [date(2024, 3, 5), None, date(1850, 1, 1)],
    "at": [datetime(2024, 3, 5, 1, 2, 3, 4), None, datetime(2024, 3, 6)],
    "utc": [datetime(2024, 3, 5, tzinfo=UTC), None, datetime(2024, 7, 5, tzinfo=UTC)],
    "clock": [time(1, 2), None, time(3)],
    "took": [timedelta(days=400, seconds=1.5), None, timedelta(seconds=-1)],
    "price": [Decimal("1.10"), None, Decimal("2.25")],
    "tags": [["p", None], None, []],
    "%s": [{"a": 1}, None, {"a": 2}],
}


@pytest.fixture
def run(app):
    job = app.job("count")(lambda item, ctx: {"fields": len(item.data)})
    return lambda items, **options: job.run(items, progress=False, **options)


def in_pandas():
    types = {"n": "Int64", "ok": "boolean"}
    return pandas.DataFrame({name: pandas.Series(values, dtype=types.get(name)) for name, values in ROWS.items()})


@pytest.mark.parametrize(
    "make",
    [
        in_pandas,
        *(
            lambda kind=kind: kind(ROWS)
            for kind in (polars.DataFrame, polars.LazyFrame, pyarrow.table, pyarrow.record_batch)
        ),
    ],
)
def test_each_library_gives_the_same_items(run, make):
    first, gaps, _ = run(make(), key_column="id").items()
    assert (first.key, gaps.key, gaps.data) == ("b", "a", dict.fromkeys(ROWS) | {"id": "a"})
    assert first.data == {name: values[0] for name, values in ROWS.items()} | {
        "day": "2024-03-05",
        "at": "2024-03-05T01:02:03.000004",
        "utc": "2024-03-05T00:00:00+00:00",
        "clock": "01:02:00",
        "took": "P1Y35DT1.5S",
        "price": "1.10",
    }


def test_pandas_comes_back_as_it_went_in(run):
    given = in_pandas().assign(
        small=numpy.array([1, 2, 3], "uint8"),
        single=numpy.array([0.1, 1, numpy.nan], "float32"),
        whole=[1.0, numpy.nan, 2.0],
        empty=numpy.nan,
        kind=pandas.Categorical(["u", None, "v"]),
        fine=pandas.to_datetime([1, None, 10**18 + 1], utc=True).tz_convert("Europe/Berlin"),
        mixed=[1, "1", None],
    )
    task = run(given, key_column="id").rerun().run(progress=False)
    back = task.to_pandas()
    assert list(back) == ["key", "state", *given, "fields", "error", "attempts"]
    pandas.testing.assert_frame_equal(back[list(given)], given)
    assert (back["fields"].dtype, back["fields"].tolist()) == ("int64", [20] * 3)


def test_polars_comes_back_as_it_went_in(run):
    given = polars.DataFrame(ROWS).with_columns(
        small=polars.Series([1, None, 3], dtype=polars.Int8),
        kind=polars.Series(["u", None, "v"], dtype=polars.Categorical),
        zoned=polars.col("utc").dt.convert_time_zone("Asia/Kolkata"),
        empty=polars.lit(None, polars.Date),
    )
    polars.testing.assert_frame_equal(
        run(given).to_polars().select(given.columns[:12] + given.columns[13:]), given.drop("%s")
    )


def test_frames_have_the_columns_of_an_export(app, answered):
    results = {"a": {"state": 1, "v": [{"p": 1}], "m": 1, "_columns": {"day": "2024-03-05"}}, "f": "bad", "s": 7}
    results |= {str(n): {"m": 2} for n in range(1000)} | {
        "z": {"v": [{"q": "x"}], "m": "two", "late": 1.5, "k" * 300: 1}
    }
    task = answered(results)
    task.correct("f", {"day": "2024-01-01", "state": 5})
    header = next(csv.reader(io.StringIO(b"".join(files.stream_results(task.items, "csv")).decode("utf-8-sig"))))
    one, two = task.to_pandas(), task.to_polars()
    assert sorted(one) == sorted(two.columns) == sorted(header[:-1]) and list(one) == header[:-1]
    assert list(one["key"]) == list(two["key"]) == list(results)
    assert (one["result.state"].dtype, two["result.state"][:3].to_list()) == ("Int64", [1, 5, None])
    assert list(one["day"][:2]) == list(two["day"][:2]) == [date(2024, 3, 5), date(2024, 1, 1)]
    assert two["corrected"][:3].to_list() == [None, "day, state", None]
    assert (one["m"].iloc[[0, -1]].tolist(), two["m"][[0, -1]].to_list()) == ([1, "two"], ["1", "two"])
    assert two["v"][[0, -1]].to_list() == ['[{"p":1}]', '[{"q":"x"}]']
    assert (two["late"].null_count(), two["late"][-1]) == (len(results) - 1, 1.5)


def test_polars_does_not_take_a_truth_for_a_number(answered):
    assert answered({"a": True, "b": 2}).to_polars()["result"].to_list() == ["true", "2"]


def test_keys(run):
    def keyed(items, **options):
        return [(record.key, record.data) for record in run(items, **options).items()]

    frame = pandas.DataFrame({"id": ["x", "y"], 0: [1.0, 2.0]})
    assert keyed(frame[1:]) == [("1", {"id": "y", "0": 2.0})]
    assert keyed(frame.set_index("id")) == [("x", {"0": 1.0}), ("y", {"0": 2.0})]
    assert keyed(frame.set_index("id"), key_column="id")[1] == ("y", {"id": "y", "0": 2.0})
    assert keyed(frame.set_index(["id", 0]))[1] == ("y/2", {"id": "y", "0": 2.0})
    assert keyed(frame.assign(id="x").set_index("id"))[1] == ("1", {"id": "x", "0": 2.0})
    assert keyed(frame, key_column="0")[1][0] == "2"
    assert keyed(frame.set_axis([0.5, 1.5]))[0][0] == "0.5"
    assert keyed([{"id": 5}], key_column="id") == [("5", {"id": 5})]
    assert keyed(frame["id"]) == [("0", "x"), ("1", "y")]
    assert keyed(frame[:0]) == [] and list(run(frame[:0]).to_polars().columns) == ["key", "state", "error", "attempts"]


def test_added_rows_that_do_not_fit_the_first_types_keep_their_values(run):
    task = run(
        polars.DataFrame({"id": ["a"], "day": [date(2024, 1, 1)], "n": polars.Series([1], dtype=polars.Int8)}),
        key_column="id",
    )
    assert task.add(pyarrow.table({"id": ["b"], "day": ["soon"], "n": [1000]}), key_column="id") == 1
    for back in (task.to_pandas(), task.to_polars()):
        assert [list(back[name]) for name in ("key", "day", "n")] == [["a", "b"], ["2024-01-01", "soon"], [1, 1000]]


def test_gaps_inside_values_and_a_frame_from_a_listing(app):
    job = app.job("listed")(lambda item, ctx: item.data)
    job.items(lambda params: pandas.DataFrame({"v": [numpy.array([1.0, numpy.nan]), {"a": pandas.NA}, "\ud800"]}))
    assert [record.result["v"] for record in job.run(progress=False).items()] == [[1.0, None], {"a": None}, "\ud800"]


def test_an_app_submits_a_frame_by_the_name_of_its_job(app, echo):
    assert [record.key for record in app.submit("echo", in_pandas(), key_column="id").items()] == ROWS["id"]


def test_a_subtask_takes_and_gives_a_frame_also_with_no_database(app):
    double = app.job("double")(lambda item, ctx: {"twice": 2 * item.data["n"]})

    @app.job("whole")
    def whole(item, ctx):
        back = ctx.map("parts", double, pandas.DataFrame({"n": [1, 2]}, index=["a", "b"])).to_pandas()
        return back.set_index("key")["twice"].to_dict()

    assert whole.run([0], progress=False).item("0").result == call_handler(whole, 0).result == {"a": 2, "b": 4}


def test_bad_tables_name_the_cause_and_submit_nothing(app, run):
    for items, column, fault in [
        (pandas.DataFrame({"id": [1]}), "pmid", "no key column 'pmid'; the table has 'id'"),
        (pandas.DataFrame({"id": [1, None]}), "id", "row 1: the key column 'id' is empty"),
        (polars.DataFrame({"id": [True]}), "id", "holds True"),
        (polars.DataFrame({"id": [1, 1]}), "id", "'1' occurs twice"),
        (polars.DataFrame({"x": [1.0, float("inf")]}), None, "row 1, column 'x'.*it is inf"),
        (polars.DataFrame({"x": [b"a"]}), None, "row 0, column 'x'.*bytes"),
        (polars.DataFrame({"x": ["é" * 2**21]}), None, "row 0: its data is 4,194,312 bytes"),
        (pandas.DataFrame([[1, 2]], columns=["a", "a"]), None, "unique column names"),
        (["text"], "id", "row 0 is not a dict"),
        (None, "id", "key_column needs a table"),
    ]:
        with pytest.raises(InvalidInput, match=fault):
            run(items, key_column=column)
    assert list(app.tasks()) == []


def test_asyncio_and_a_frame_of_known_answers(echo):
    async def main():
        task = await echo.aio.run(pandas.DataFrame({"id": ["a", "b"], "n": [1, 2]}), key_column="id", progress=False)
        before = await task.to_pandas()
        await task.correct("a", {"n": 5})
        return await task.compare(before), await task.compare(task)

    changed, same = asyncio.run(main())
    assert ([(miss.key, miss.value, miss.expected) for miss in changed.differences], same.differences) == (
        [("a", 5, 1)],
        [],
    )


def test_a_notebook_shows_a_small_table_of_text(echo):
    task = echo.run([Item(f"k{n}", {"<i>": "<script>" + "x" * 500}) for n in range(30)], progress=False)
    shown = task._repr_html_()
    assert shown.count("<tr>") == 11 and "10 of 30 items" in shown and "30 of 30 succeeded" in shown
    assert "<script>" not in shown and "<i>" not in shown and len(shown) < 4000
    task.delete()
    assert "<table" not in task._repr_html_()


def test_none_of_the_libraries_is_needed(url):
    program = f"""
import sys
sys.modules.update(pandas=None, polars=None, pyarrow=None)
from fanout_core import Fanout
task = Fanout({url!r}).job("j")(lambda item, ctx: item.data).run([1], progress=False)
assert task.compare([1]).columns["result"].same == 1 and "<td>1" in task._repr_html_() and "narwhals" not in sys.modules
task.to_polars()"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.endswith("to_polars needs polars: pip install polars\n")
