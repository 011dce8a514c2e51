"""What counts as an outage, and when it is probed."""

import pytest

from fanout_core.runtime.limits.outage import Outage, follow
from fanout_core.runtime.limits.report import End, Mark, Report


def failure(number, item="a", **more):
    return End("failed", Mark(number), item=item, **{"backoff": 10, "patience": 3600, **more})


def after(outage, *ends, at=0, answered=0):
    return follow(outage, Report(Mark(1000, 1000, at), answered, False, ends))


def begun():
    return after(Outage(), *map(failure, range(1, 6), "abcab"))


@pytest.mark.parametrize(
    ("failed", "items", "answered", "more", "is_outage"),
    [
        pytest.param([1, 2, 3, 4, 5], "abcab", 0, {}, True, id="three items"),
        pytest.param([4, 1, 5, 2, 3], "abcab", 0, {}, True, id="out of order"),
        pytest.param([1, 2, 3, 4, 5, 6], "ababab", 0, {}, False, id="two items"),
        pytest.param([1, 2, 3, 4, 5], "aaaaa", 0, {"general": True}, True, id="one item's 503s"),
        pytest.param([1], "a", 0, {"general": True, "spent": True}, True, id="spent credit"),
        pytest.param([1], "a", 0, {"general": True, "retry_after": 60}, True, id="a long wait"),
        pytest.param([1, 2, 3, 4, 4], "abcdd", 0, {}, False, id="four calls, and one told twice"),
        pytest.param([1, 3, 5, 7, 9, 11], "abcdef", 0, {}, False, id="scattered among slow calls"),
        pytest.param([1, 3, 5, 7, 9, 10, 11, 12, 13], "abcdefghi", 0, {}, False, id="a row by chance"),
        pytest.param([1, 2, 3, 4, 5], "abcde", 6, {}, False, id="before an answer"),
        pytest.param([7, 8, 9, 10, 11], "abcde", 6, {}, True, id="after an answer"),
    ],
)
def test_what_counts_as_an_outage(failed, items, answered, more, is_outage):
    outage = Outage()
    for number, item in zip(failed, items, strict=True):
        outage = after(outage, failure(number, item, **more), answered=answered)
    assert outage.holds(0) == is_outage


def test_only_an_answer_to_a_later_call_ends_it():
    assert [after(begun(), answered=number).holds(0) for number in (5, 6)] == [True, False]


@pytest.mark.parametrize(
    ("more", "gaps"),
    [({}, [10, 11, 12.1, 13.31, 14.641]), ({"first_attempt": False}, [10, 20, 40, 60, 60])],
    ids=["fresh items", "retries"],
)
def test_gaps_grow_by_a_tenth_and_double_once_probes_go_to_items_that_have_failed(more, gaps):
    outage, at, seen = begun(), 0, []
    for number in range(6, 11):
        seen.append(outage.probe_at - at)
        at = outage.probe_at
        outage = after(outage, failure(number, probe=True, asked_at=at, **more), at=at)
    assert seen == pytest.approx(gaps)


@pytest.mark.parametrize(("asked_at", "holds"), [(5, False), (3999, True)])
def test_slow_probes_use_up_the_patience_and_an_outage_that_nobody_waited_for_does_not(asked_at, holds):
    assert begun().has_outlasted_patience(asked_at, 4000) != holds
    assert after(begun(), failure(6, probe=True, asked_at=asked_at), at=4000).holds(4000) == holds
