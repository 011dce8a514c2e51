"""A limit with a `burst` lets unused rate be caught up on, and still never passes its rate."""

import pytest

from fanout_core import InvalidInput
from fanout_core.api import operating
from tests.limits.provider import Provider
from tests.sharing.watching import outcome
from tests.support.by_hand import HandWorker
from tests.support.postgres import query

TURN = 360.025  # Seconds, at 10 in an hour and its margin.


def asker(app):
    """A process's function that asks for calls, and returns how many may start."""
    worker = HandWorker(app)
    app.submit("ask", [0])
    [run] = worker.settle_and_claim(free_threads=1)
    return lambda calls=20, **options: worker.ask_limit("api", *[run] * calls, **options)


@pytest.fixture
def ask(app):
    app.limit("api", rate="10/hour")
    app.job("ask")(lambda item, ctx: None)
    return asker(app)


def keep_lines_awake(url):
    query(url, "UPDATE fanout.limit_line SET seen_at = now() + '1 min'")


def pass_turns(url, turns):
    query(
        url,
        """UPDATE fanout.limit_state SET granted_at = granted_at - fanout.seconds(%(seconds)s);
           UPDATE fanout.limit_window SET at = at - fanout.seconds(%(seconds)s)""",
        {"seconds": turns * TURN},
    )


@pytest.mark.parametrize(("burst", "cost", "calls"), [(0, 1, 1), (1, 1, 1), (4, 1, 4), (7, 2, 3), (2, 3, 1)])
def test_an_idle_limit_starts_at_once_what_fits_its_burst(ask, burst, cost, calls):
    assert [ask(burst=burst, cost=cost), ask(burst=burst, cost=cost)] == [calls, 0]


def test_a_burst_is_saved_up_at_the_rate_and_no_period_holds_more_than_the_rate(ask, url):
    granted = [ask(burst=4)]
    for turns in (1, 2, 6, 0.9, 0.1, 100):
        pass_turns(url, turns)
        granted.append(ask(burst=4))
    # After nine turns four are saved up, but the hour has room for three. At the tenth the first four have left it.
    assert granted == [4, 1, 2, 3, 0, 2, 4]


def test_a_pace_that_429s_have_lowered_has_no_burst_and_owes_nothing_for_the_last(ask, url):
    assert ask(burst=4) == 4
    query(url, "UPDATE fanout.limit_state SET found_rate = 0.02")
    for turns in (1, 100):
        pass_turns(url, turns)
        assert ask(burst=4) == 1


def test_a_higher_rate_holds_at_once_after_a_burst(app, ask, url):
    assert ask(burst=8) == 8
    operating.set_limit(app, "api", rate="1000/hour")
    pass_turns(url, 0.01)
    assert ask(burst=8) == 1


def test_a_debt_takes_nothing_from_what_was_saved_up(ask, url):
    assert ask(burst=4) == 4
    pass_turns(url, 4)
    assert ask(burst=4, owed=1) == 0
    pass_turns(url, 1)
    assert ask(burst=4) == 4


def test_a_burst_does_not_pass_a_heavy_call_that_waits_for_room_in_the_period(app, ask, url):
    rival = asker(app)
    assert [ask(burst=8, calls=8), ask(calls=0)] == [8, 0]  # The second gives their permits back.
    pass_turns(url, 7)
    assert rival(burst=8, cost=3, calls=1) == 0
    keep_lines_awake(url)
    assert ask(burst=8, calls=1) == 0


def test_a_burst_is_shared_by_the_lines_that_wait(app, ask, url):
    rival = asker(app)
    assert [ask(burst=6, hold=TURN), rival(burst=6)] == [0, 0]
    query(url, "UPDATE fanout.limit_state SET shut_until = now()")
    keep_lines_awake(url)
    assert ask(burst=6) == 3


def test_a_burst_shrinks_to_a_rate_that_an_operator_lowers(app, ask):
    operating.set_limit(app, "api", rate="2/hour")
    assert ask(burst=4) == 2


def test_a_small_task_does_not_wait_for_even_spacing(app, start):
    app.limit("api", rate="100/day", burst=20)
    provider = Provider()

    @app.job("ask")
    def ask(item, ctx):
        with ctx.limit("api"):
            provider.call(item.key)

    start()
    assert outcome(ask.submit(range(20)).wait(30)) == ("completed", 20, 0, 0)


@pytest.mark.parametrize(
    ("rate", "burst", "cause"),
    [(None, 5, "needs a rate"), *(("10/minute", bad, "from 0 to") for bad in (11, -1, True, "5", float("nan")))],
)
def test_a_burst_that_cannot_hold_is_refused(app, rate, burst, cause):
    with pytest.raises(InvalidInput, match=cause):
        app.limit("api", rate=rate, burst=burst)
