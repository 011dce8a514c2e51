"""Items of megabytes: no claim, page or copy brings more of them at once than it needs."""

import pytest

from fanout_core import InvalidInput, Item
from fanout_core.store.run import claims
from fanout_core.store.task import items
from fanout_core.supervisor.inline import inline_worker
from tests.support.postgres import query
from tests.watching.support import serving

MIB = 1024 * 1024


def large(count):
    """They compress to almost nothing, which must not make them pass for small."""
    return [Item(f"k{n}", f"{n:03}" + "x" * MIB) for n in range(count)]


def test_the_limit_is_4_mib_and_that_of_params_stays(echo):
    most = "é" * (2 * MIB - 1)
    assert echo.run([most], progress=False).item("0").result == most
    with pytest.raises(InvalidInput, match="4,194,305 bytes as JSON, over the limit of 4,194,304"):
        echo.submit([most + "x"])
    with pytest.raises(InvalidInput, match="over the limit of 65,536"):
        echo.submit([1], params={"p": "x" * 70_000})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sync", "async", "batch", "async batch"])
def test_claims_stay_small_and_handlers_get_it_all(app, monkeypatch, kind):
    def answer(given, ctx):
        return [answer(item, ctx) for item in given] if isinstance(given, list) else [given.data[:3], len(given.data)]

    async def answer_async(given, ctx):
        return answer(given, ctx)

    def watched(*arguments, **options):
        reply = real(*arguments, **options)
        sizes.append(len(str(reply.claims)))
        return reply

    sizes, real = [], claims.settle_and_claim
    monkeypatch.setattr(claims, "settle_and_claim", watched)
    job = app.job("j", **{"batch": 4} if "batch" in kind else {})(answer_async if "async" in kind else answer)
    task = job.submit([Item("small", "abc"), *large(2)])
    task.add(large(4))
    task.add([Item("small", "new" + "y" * MIB)], changed="replace")
    copy = task.rerun()
    with inline_worker(app):
        app.wait([task, copy], 60)
    expected = [["new", MIB + 3], *([f"{n:03}", MIB + 3] for n in range(4))]
    assert [record.result for record in task.items()] == [record.result for record in copy.items()] == expected
    assert 100 < max(sizes) < 10_000


def test_a_run_whose_data_is_replaced_before_it_has_it_calls_no_handler(app, monkeypatch):
    def late(*arguments):
        monkeypatch.setattr(items, "data_at", real)
        task.add([Item("k0", "new" + "y" * MIB)], changed="replace")
        return real(*arguments)

    seen, real = [], items.data_at
    monkeypatch.setattr(items, "data_at", late)
    task = app.job("j")(lambda item, ctx: seen.append(item.data[:3])).submit(large(1))
    assert (task.run(progress=False).status().succeeded, seen) == (1, ["new"])


@pytest.mark.slow
def test_pages_and_searches_take_a_few_at_a_time(app, url, echo):
    task = echo.submit(large(30))
    assert len(items.page(app.backend.db, int(task.id), state=None, after=-1, limit=1000)) == 4
    assert query(url, "SELECT upto FROM fanout.search_items(%s, -1, 9, NULL, NULL, 'z', 'z')", [task.id]) == [(0,)]
    with serving(app) as api:
        path = f"/tasks/{task.id}/items"
        assert len(api.get(path).json()["items"]) == 4
        brief = api.get(path, params={"brief": True, "limit": 25}).json()["items"]
        assert [item["data"] for item in brief] == [f'"{n:03}' + "x" * 996 for n in range(25)]
        assert len(api.get(path, params={"brief": True, "key": "k7"}).content) < 2000


@pytest.mark.slow
def test_a_rerun_copies_them_in_several_statements(url, echo):
    first = echo.submit(large(70))
    assert query(url, "SELECT fanout.copy_items(0, %s, 0, 70)", [first.id]) == [(64,)]
    assert [record.data[:3] for record in first.rerun().items()] == [f"{n:03}" for n in range(70)]
