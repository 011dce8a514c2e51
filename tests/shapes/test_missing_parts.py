"""A parent does not succeed with a hole that it has not seen."""

import pytest

from fanout_core import PermanentError
from fanout_core.testing import call_handler

READINGS = {
    "blind": (lambda parts: [part.result for part in parts.items()], None),
    "counted": (lambda parts: parts.status().failed and [part.result for part in parts.items()], [1.0, None]),
    "by state": (lambda parts: [part.result if part.state else 0 for part in parts.items()], [1.0, None]),
    "by error": (lambda parts: [bool(part.error) and part.result for part in parts.items()], [False, None]),
    "filtered": (lambda parts: [part.result for part in parts.items("succeeded")], [1.0]),
    "whole": (lambda parts: [part.as_dict()["result"] for part in parts.items()], [1.0, None]),
}
HOLE = r"the part '1' of subtask \d+ has no result, as it failed: ZeroDivisionError"


@pytest.fixture
def part(app):
    return app.job("part", retries=0)(lambda item, ctx: 1 / item.data)


def test_a_failed_parts_result_fails_a_parent_that_has_not_looked_as_it_does_in_a_test(app, part, start):
    whole = app.job("whole")(lambda item, ctx: READINGS[item.data][0](ctx.map("parts", part, [1, 0])))
    start()
    task = whole.submit(list(READINGS))
    assert task.wait(60).failed == 1
    assert [record.result for record in task.items()] == [expected for _, expected in READINGS.values()]
    assert "has no result, as it failed: ZeroDivisionError" in task.item("0").error
    with pytest.raises(PermanentError, match=HOLE):
        call_handler(whole, "blind")
    for name, (_, expected) in list(READINGS.items())[1:]:
        assert call_handler(whole, name).result == expected


def test_so_it_does_in_async_code_and_so_does_a_listing_that_failed(app, part, start):
    @part.items
    def listing(params):
        raise PermanentError("the folder is gone")

    @app.job("whole")
    async def whole(item, ctx):
        parts = await ctx.amap("parts", part, item.data)
        return [each.result async for each in parts.aio.items()]

    start()
    task = whole.submit([[1, 0], None, []])
    task.wait(60)
    hole, unlisted, empty = task.items()
    assert ("has no result" in hole.error, empty.result) == (True, [])
    assert "could not list its parts: the folder is gone" in unlisted.error
