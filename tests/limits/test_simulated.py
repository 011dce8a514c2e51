"""Each kind of trouble, for simulated hours. A provider's first 20 seconds count by themselves too."""

import math
from statistics import mean

import pytest

from tests.limits.simulation import Bucket, Window, at_random, down, play

pytestmark = pytest.mark.slow

HOURS = 2 * 3600
# A limit's bounds, and the rate of calls that they allow when all is well.
BY_RATE, BY_CONCURRENCY = {"rate": 5}, {"concurrency": 5}
BUSY_BY_RATE, BUSY_BY_CONCURRENCY = {"rate": 40}, {"concurrency": 8, "latency": 0.2}


def early_share(trouble, bounds):
    """Over 20 seconds chance alone moves the share of failures, so this is the mean of several runs."""
    return mean(play(20, trouble, seed=seed, **bounds).rate(0, 20) / 40 for seed in range(8))


@pytest.mark.parametrize(("share", "kept"), [(0.05, 0.85), (0.3, 0.6)])
@pytest.mark.parametrize(
    ("bounds", "busy"), [(BY_RATE, BUSY_BY_RATE), (BY_CONCURRENCY, BUSY_BY_CONCURRENCY)], ids=["rate", "concurrency"]
)
def test_429s_at_random_cost_little_more_than_their_share(share, kept, bounds, busy):
    assert early_share(at_random(share, 429), busy) >= kept
    assert play(HOURS, at_random(share, 429), **bounds).rate(0, HOURS) >= kept * 5


@pytest.mark.parametrize(("share", "kept"), [(0.05, 0.85), (0.3, 0.6)])
def test_429s_at_random_stop_holding_the_limit_for_the_wait_that_they_name(share, kept):
    assert play(HOURS, at_random(share, 429, retry_after=1), **BY_RATE).rate(0, HOURS) >= kept * 5


def test_bad_luck_in_the_first_refusals_does_not_collapse_the_pace():
    assert min(play(20, at_random(0.3, 429), rate=50, seed=seed).rate(0, 20) for seed in range(60)) >= 0.55 * 50


def test_500s_at_random_are_no_outage():
    assert early_share(at_random(0.3, 500), BUSY_BY_CONCURRENCY) >= 0.8
    assert play(HOURS, at_random(0.3, 500), **BY_CONCURRENCY).rate(0, HOURS) >= 0.8 * 5


@pytest.mark.parametrize("header", [None, float, math.ceil], ids=["no header", "exact", "whole seconds"])
def test_an_allowance_that_nobody_declared_is_used_and_seldom_passed(header):
    assert play(20, Bucket(30, 30, header), latency=0.5).rate(0, 20) >= 0.9 * 30
    played = play(HOURS, Bucket(4, 4, header))
    assert played.rate(0, HOURS) >= 0.9 * 4
    assert played.refused() < 0.1


@pytest.mark.parametrize("header", [None, math.ceil], ids=["no header", "whole seconds"])
@pytest.mark.parametrize("sliding", [False, True], ids=["fixed", "sliding"])
def test_so_is_an_allowance_for_each_minute(header, sliding):
    played = play(HOURS, Window(3, sliding, header))
    assert played.rate(0, HOURS) >= 0.9 * 3
    assert played.refused() < 0.15


@pytest.mark.parametrize("rate", [5, 8, 10, 20, 30])
@pytest.mark.parametrize("sliding", [False, True], ids=["fixed", "sliding"])
def test_so_is_one_for_each_second_that_names_no_wait(rate, sliding):
    played = play(120, Window(rate, sliding, seconds=1), concurrency=16, latency=0.05)
    assert played.rate(0, 120) >= 0.8 * rate
    assert played.refused() < 0.2


def test_so_is_one_of_tokens_with_unequal_costs():
    played = play(HOURS, Bucket(4000, 20_000), costs=lambda dice: min(dice.lognormvariate(6.4, 1), 15_000))
    assert played.rate(0, HOURS) >= 0.9 * 4000
    assert played.refused() < 0.2


def test_an_allowance_is_found_among_429s_at_random():
    played = play(HOURS, at_random(0.1, 429), Bucket(4, 20))
    assert played.rate(0, HOURS) >= 0.9 * 4
    assert played.refused() < 0.3


def test_the_pace_follows_an_allowance_that_halves_and_doubles():
    played = play(1800, Bucket(lambda now: 1 if 600 <= now < 1200 else 2, 3))
    for since, allowed in [(120, 2), (720, 1), (1320, 2)]:
        assert played.rate(since, since + 480) >= 0.9 * allowed
    assert played.refused() < 0.1


def test_the_pace_stays_under_the_declared_rate_and_returns_to_it():
    played = play(900, Bucket(lambda now: 1 if now < 300 else 100, 3), rate=2)
    assert 0 < played.fastest < 2
    assert played.rate(600, 900) == pytest.approx(2, rel=0.01)


def test_an_hour_in_which_every_call_is_refused_leaves_no_mark():
    played = play(4000, down(60, 3660, 429), **BY_RATE)
    assert sum(status == 429 for _, _, status in played.calls) < 1000
    assert played.rate(3720, 4000) >= 0.95 * 5


@pytest.mark.parametrize(("status", "most_calls", "late"), [(503, 150, 0.05), (500, 90, 0.1)])
@pytest.mark.parametrize("seconds", [20, 300, 3500])
def test_an_outage_takes_few_calls_and_its_end_is_soon_seen(status, most_calls, late, seconds):
    played = play(seconds + 200, down(60, 60 + seconds, status), **BY_RATE)
    assert len(played.outages) == 1
    assert sum(each == status for _, _, each in played.calls) <= most_calls
    back = next(at for at, _, each in played.calls if at > 60 and each == 200) - 60 - seconds
    assert back <= min(60, (1 if status == 503 else 10) + late * seconds)
    assert played.rate(seconds + 130, seconds + 200) >= 0.95 * 5


def test_a_short_backoff_does_not_flood_an_outage_with_probes():
    played = play(30, down(5, 20), concurrency=10, latency=0.05, backoff=0.5)
    assert sum(status == 503 for _, _, status in played.calls) <= 60
