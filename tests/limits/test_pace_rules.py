"""What the pace may be measured from."""

import pytest

from fanout_core.runtime.limits.pace import Pace, follow
from fanout_core.runtime.limits.report import End, Mark, Report


def burst(pace, first, at):
    """Twenty calls in a second, of which every fourth is refused."""
    for number in range(first, first + 20):
        start = Mark(number, number - 1, at + (number - first) / 20)
        ends = [] if number % 4 else [End("refused", start)]
        pace = follow(pace, Report(start._replace(cost=number), 0, not ends, ends))
    return pace


@pytest.mark.parametrize("idle", [30, 86_400])
@pytest.mark.parametrize("rate", [None, 20])
def test_the_time_between_tasks_does_not_lower_the_pace(rate, idle):
    pace = burst(burst(Pace(rate), 1, 0), 21, idle)
    assert pace.rate is None or pace.rate > 10


def test_nor_does_an_outage():
    probe = End("failed", Mark(21, 20, 5), probe=True)
    pace = follow(burst(Pace(), 1, 0), Report(Mark(21, 21, 5), 0, False, [probe]))
    pace = burst(pace, 22, 10)
    assert pace.rate is None or pace.rate > 10


def test_refusals_in_steady_work_do():
    assert burst(burst(Pace(), 1, 0), 21, 1).rate == pytest.approx(15, rel=0.05)


def test_refusals_that_name_a_wait_pass_for_random_only_after_two_slower_paces():
    def refuse_a_quarter(before):
        marks = [Mark(calls := before.step.calls + n, calls, before.step.at + n / before.rate) for n in range(1, 31)]
        ends = [End("refused", mark, 1, retry_after=0.02) for mark in marks[::4]]
        return follow(before, Report(marks[-1], 0, False, ends))

    first = refuse_a_quarter(Pace(36, step=Mark(0, 0, 1), share_before=0.27))
    assert first.rate < 30 and not first.random_share
    assert refuse_a_quarter(first).random_share == 0.25
