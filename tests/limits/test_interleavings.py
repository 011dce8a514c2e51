"""Orders of events that threads seldom produce. The test plays the limit client's thread, one turn at a time."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from fanout_core.model.catalog import LimitConfiguration
from fanout_core.runtime.limits.client import LimitClient
from fanout_core.runtime.limits.permit import Permit
from fanout_core.runtime.limits.report import End
from tests.support.by_hand import HandWorker
from tests.support.postgres import query

FAILURE = End("failed", item="a", general=True, backoff=600)


@pytest.fixture
def hand(app):
    app.limit("api")
    app.limit("other")
    app.job("ask")(lambda item, ctx: None)
    worker = HandWorker(app)
    app.submit("ask", [0])
    [run] = worker.settle_and_claim(free_threads=1)
    claim = Mock(message_id=run.message_id, token=run.token, task_id=run.task_id, group="")
    limits = dict.fromkeys(("api", "other"), LimitConfiguration(None))
    client = LimitClient(worker.db, Mock(process_id=worker.owner.process), limits, lambda waiters: None)

    def ask(*names, **more):
        return client.request(Permit(claim, dict.fromkeys(names, 1), **more))

    def turn():
        client._read_inbox()
        while client._has_to_send():
            client._sync()

    return SimpleNamespace(client=client, process=worker.owner.process, ask=ask, turn=turn)


def test_a_permit_that_is_released_while_it_rests_is_never_granted(hand, url):
    permit = hand.ask("api", not_before=1)
    turns = hand.client.turns(permit)
    next(turns)
    hand.client.release(permit)
    assert next(turns).result() is None
    hand.turn()
    assert query(url, "SELECT in_use FROM fanout.limit_line") == []


def test_a_failure_in_a_room_counts_though_its_release_is_seen_first(hand, url, monkeypatch):
    monkeypatch.setattr("fanout_core.runtime.limits.room.LASTS", 600)
    hand.ask("api")
    hand.turn()
    permit = hand.ask("api")
    assert permit.room
    hand.client.wake()
    hand.turn()

    hand.client.wake()
    hand.client._read_inbox()
    hand.client.report(permit, FAILURE._replace(spent=True))
    hand.client.release(permit)
    hand.client._sync()
    hand.turn()
    assert query(url, "SELECT outage_since IS NOT NULL FROM fanout.limit_state") == [(True,)]


def test_a_line_that_ends_takes_nothing_from_what_another_knows_of_their_key(hand, monkeypatch):
    monkeypatch.setattr("fanout_core.runtime.limits.room.LASTS", 0)
    failing, ending = hand.ask("api"), hand.ask("api", "other")
    hand.turn()
    hand.client.report(failing, FAILURE)
    hand.client.release(failing)
    hand.turn()

    hand.client.release(ending)
    again = hand.ask("api")
    hand.turn()
    assert again.doubted


def test_the_answers_of_a_rooms_last_calls_are_told(hand, url, monkeypatch):
    monkeypatch.setattr("fanout_core.runtime.limits.room.LASTS", 600)
    for _ in range(2):
        permit = hand.ask("api")
        hand.turn()
        permit.answered = True
        hand.client.release(permit)
        hand.turn()
    assert permit.room
    hand.client.wake(f"{hand.process} 1")
    hand.turn()
    assert query(url, "SELECT grants, answered FROM fanout.limit_state") == [(2, 2)]
