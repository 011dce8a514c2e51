"""429s cost no item, and a limit finds the pace that its provider allows."""

import json

import pytest

from fanout_core.api import operating
from fanout_core.model.parsing import Rate
from fanout_core.runtime.run import outcome as outcomes
from tests.providers.provider import HttpError, Provider
from tests.sharing.watching import limit, outcome
from tests.support.by_hand import HandWorker
from tests.support.postgres import query

GAP = """SELECT date_part('epoch', fanout.next_turn(a, p) - granted_at)
         FROM fanout.pace p, fanout.allowance a WHERE kind = 'limit'"""


def declare(app, provider, **options):
    @app.job("ask", **{"backoff": 0.02, **options})
    def ask(item, ctx):
        with ctx.limit("api", cost=item.data or 1):
            provider.call(item.key)
        return ctx.attempt

    return ask


@pytest.mark.slow
@pytest.mark.parametrize("header", [True, False], ids=["retry-after-ms", "no header"])
def test_with_no_rate_declared_no_item_fails_or_spends_a_retry(app, url, start, header):
    app.limit("api")
    provider = Provider(rate=30, header=header)
    ask = declare(app, provider, retries=1)
    start()
    task = ask.submit([None] * 100)
    assert outcome(task.wait(90)) == ("completed", 100, 0, 0)
    assert {item.result for item in task.items()} == {1}
    assert 0 < len(provider.statuses(429)) < 50
    assert query(url, "SELECT found_rate < 120 FROM fanout.pace") == [(True,)]


@pytest.mark.parametrize(("retries", "calls"), [(0, 1), (2, 4 + 3)])
def test_429s_count_as_errors_in_the_end_and_at_once_with_no_retries(app, start, monkeypatch, retries, calls):
    monkeypatch.setattr(outcomes, "MAX_DEFERRALS", 4)
    app.limit("api")
    provider = Provider()
    provider.down = HttpError(429, retry_after_ms=1)
    ask = declare(app, provider, retries=retries, backoff=0.001)
    start()
    assert outcome(ask.submit([None]).wait(30)) == ("completed", 0, 1, 0)
    assert len(provider.calls) == calls


class Simulation:
    """Plays a provider against the limit's SQL, and moves the stored times back instead of waiting."""

    def __init__(self, app, url):
        app.queue("default", concurrency=None)
        job = app.job("ask")(lambda item, ctx: None)
        self.worker, self.tokens, self.grants, self.real = HandWorker(app), 3, 0, None
        job.submit([0])
        [self.run] = self.worker.settle_and_claim(free_threads=1)

    def play(self, allowed, seconds):
        """Returns the share of the allowance that was used, and of the calls that were refused."""
        accepted = refused = elapsed = 0
        while elapsed < seconds:
            granted = self.worker.ask_limit("api", *[self.run] * 8)
            good = min(granted, int(self.tokens))
            self.tokens -= good
            news = {"answered": self.grants + good, "answers": good} if good else {}
            self.grants += granted
            if bad := granted - good:
                news |= {"refused": self.grants, "refusals": bad, "refused_cost": bad, "hold": 1 / allowed}
            self._tell(news)
            step = self.pass_time()
            self.tokens = min(self.tokens + allowed * step, 3)
            accepted, refused, elapsed = accepted + good, refused + bad, elapsed + step
        return accepted / elapsed / allowed, refused / (accepted + refused)

    def _tell(self, news):
        self.worker.db.write("SELECT fanout.learn('api', %(news)s, clock_timestamp())", {"news": json.dumps(news)})

    def pass_time(self):
        """Make the next turn come now."""
        times = ("granted_at", "shut_until", "slowed_at", "raised_at", "counted_from", "refused_at")
        [(step, real)] = self.worker.db.write(
            """SELECT greatest(0.01,
                       date_part('epoch', greatest(shut_until, fanout.next_turn(a, p)) - clock_timestamp())),
                   date_part('epoch', clock_timestamp())
               FROM fanout.pace p, fanout.allowance a WHERE a.kind = 'limit'"""
        )
        moves = ", ".join(f"{name} = {name} - fanout.seconds(%(step)s)" for name in times)
        self.worker.db.write(
            f"UPDATE fanout.pace SET {moves}; UPDATE fanout.spend SET at = at - fanout.seconds(%(step)s)",
            {"step": step},
        )
        passed, self.real = real - (self.real or real), real
        return step + passed


def test_the_pace_follows_an_allowance_that_halves_and_doubles(app, url):
    app.limit("api")
    simulation = Simulation(app, url)
    for allowed in (2, 1, 2):
        simulation.play(allowed, seconds=45)
        used, refused = simulation.play(allowed, seconds=45)
        assert (used > 0.8, refused < 0.2) == (True, True), (allowed, used, refused)


def test_the_pace_never_rises_above_the_declared_rate(app, url):
    app.limit("api", rate="2/second")
    simulation = Simulation(app, url)
    simulation.play(1, seconds=20)
    assert query(url, "SELECT found_rate < 1.5 FROM fanout.pace") == [(True,)]
    simulation.play(100, seconds=60)
    assert query(url, "SELECT found_rate FROM fanout.pace") == [(None,)]
    assert simulation.play(100, seconds=20)[0] <= 0.02


@pytest.mark.parametrize(
    ("costs", "refused"),
    [([0.1, 0.2, 0.3], 0.6), ([10, 50000, 50000], 100000)],
    ids=["fractions that are all refused", "a light call before heavy ones"],
)
def test_a_429_does_not_make_the_next_calls_wait_for_hours(app, url, costs, refused):
    app.limit("api")
    simulation = Simulation(app, url)
    for _ in range(4):
        for cost in costs:
            while not simulation.worker.ask_limit("api", simulation.run, cost=cost):
                assert simulation.pass_time() < 60
            simulation.grants += 1
        news = {"refused": simulation.grants, "refusals": 3 if refused < 1 else 2, "refused_cost": refused}
        simulation.worker.ask_limit("api", **news)


def test_an_item_that_gets_further_in_each_run_goes_on_lowering_the_pace(app, url, start):
    app.limit("api")
    refused = []

    @app.job("pages", backoff=0.001)
    def pages(item, ctx):
        def read(page):
            with ctx.limit("api"):
                if page == len(refused) + 1:
                    refused.append(page)
                    raise HttpError(429, retry_after_ms=1)

        for page in range(7):
            ctx.step(f"page {page}", lambda page=page: read(page))
        return query(url, "SELECT slowed_grant FROM fanout.pace")[0][0]

    start()
    task = pages.submit([0])
    task.wait(30)
    assert next(task.items()).result == 12


def test_a_rate_that_an_operator_lowers_below_the_costs_fails_no_item(app, url, start):
    app.limit("api", rate="200000/minute")
    ask = declare(app, Provider())
    operating.set_limit(app, "api", rate="3000/0.1s")
    start()
    task = ask.submit([4000] * 6)
    assert outcome(task.wait(30)) == ("completed", 6, 0, 0)
    assert limit(app).spent == 24000


@pytest.mark.parametrize(("text", "gap"), [("1.9/second", 1.06 / 1.9), ("0.7/second", 1.06 / 0.7), ("0.5/minute", 122)])
def test_a_fractional_rate_runs_and_shows_as_written(app, url, text, gap):
    app.limit("api", rate=text)
    simulation = Simulation(app, url)
    assert str(Rate(limit(app).rate, limit(app).period)) == text
    gaps = []
    for _ in range(4):
        assert simulation.worker.ask_limit("api", simulation.run, simulation.run) == 1
        gaps.append(query(url, GAP)[0][0])
        simulation.pass_time()
    assert gaps == pytest.approx([gap] * 4)
