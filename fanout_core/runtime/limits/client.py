"""The thread that takes and releases limits for all of a process's handlers, so that they share its statements."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty

import structlog

from fanout_core.model.catalog import LimitConfiguration
from fanout_core.model.errors import FanoutError, Held
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.futures import known
from fanout_core.runtime.limits import room
from fanout_core.runtime.limits.line import Line
from fanout_core.runtime.limits.news import PendingNews, advance
from fanout_core.runtime.limits.permit import STALE_GRANT, Permit, cost_too_high
from fanout_core.runtime.limits.report import End, Mark
from fanout_core.runtime.limits.waiters import Waiters
from fanout_core.runtime.mailbox import Mailbox
from fanout_core.runtime.shared_state import Host
from fanout_core.store.connection import liveness
from fanout_core.store.connection.database import Database, reconnect_delay
from fanout_core.store.run import permits as store

_POLL = 0.5  # Seconds between asks while waiting, in case a notification was missed. Many lines stretch it.
_POLLS_A_SECOND = 100
_TICK = 0.1  # Seconds between looks over the waiters, which need no statement, and between a room's news.
_MISSED_TURNS = 2  # Then a late grant goes ahead, or a slow process or database might never make a call.
_GATHER = 0.01  # Seconds that the runs which a statement has served get to come back for the next.
_MOST_LINES = 200  # In one statement.

log = structlog.get_logger(__name__)


class LimitClient:
    """Other threads only send it messages. It calls `on_waiters` when those change."""

    def __init__(
        self, db: Database, host: Host, limits: Mapping[str, LimitConfiguration], on_waiters: Callable[[Waiters], None]
    ) -> None:
        self._db = db
        self._host = host
        self._limits = limits
        self._on_waiters = on_waiters
        self._inbox: Mailbox[Callable[[], object]] = Mailbox()
        self._lines: dict[tuple[tuple[str, ...], int], Line] = {}
        self._by_number: dict[int, Line] = {}
        self._due: dict[Line, None] = {}  # The lines to send at once. Others wait for their `ask_at`.
        self._waiting: dict[Permit, Line] = {}
        self._granted: dict[Permit, Line] = {}
        self._news = PendingNews()
        self._numbers = itertools.count(1)
        self._last_number = 0
        self._waiters = Waiters()
        self._ask_at = self._tick_at = math.inf
        self._ticked_at = self._retry_at = 0.0
        self._failures = 0
        self._out_of_step = False  # The database may have forgotten a statement, or run one whose reply was lost.
        self._closing = False

    def request(self, permit: Permit) -> Permit:
        """Join the line for the permit's limits. It must be released, granted or not."""
        permit.keys = tuple(self._key(name, permit.claim) for name in permit.costs)
        line = self._lines.get((permit.keys, 0))
        if not (permit.not_before or (line and line.room.take(permit))):
            self._inbox.put(partial(self._join, permit))
        return permit

    def turns(self, permit: Permit) -> Iterator[Future[float | None]]:
        """The times to wait for: the end of its rest, its `start`, and a new one if its run was frozen past that."""
        if permit.room:
            return
        if permit.not_before:
            yield known(permit.not_before)
            self._inbox.put(partial(self._join, permit))
        for _ in range(_MISSED_TURNS):
            yield permit.start
            if time.monotonic() - (permit.start.result() or 0) < STALE_GRANT:
                return
            permit.renew()
            self._inbox.put(partial(self._join, permit, True))
        yield permit.start

    def call_off(self, permit: Permit) -> None:
        """End the permit's wait, unless it has been granted."""
        permit.called_off = True
        permit.resolve(None)

    def release(self, permit: Permit) -> None:
        if not permit.room:
            if not permit.start.done():
                permit.resolve(None)
            self._inbox.put(partial(self._leave, permit))
        elif permit.answered:
            permit.room.give_back(permit)
        else:  # It must not overtake the report of its failure.
            self._inbox.put(partial(permit.room.give_back, permit))

    def report(self, permit: Permit, end: End, error: str = "") -> None:
        """Tell the limits how the permit's call failed. The database hears of it no later than of the release."""
        patience = {name: self._limits[name].patience for name in permit.costs}
        self._tell(permit, partial(self._news.failed, permit, end, error, patience))

    def hold(self, permit: Permit, seconds: float) -> None:
        self._tell(permit, partial(self._news.hold, permit.keys, seconds))

    def correct(self, permit: Permit, limit: str, owed: float) -> None:
        self._inbox.put(partial(self._news.owe, self._key(limit, permit.claim), owed, not permit.room))

    def wake(self, payload: str = "") -> None:
        """A notification names a process and one of its lines. With none, the listener has just reconnected."""
        process, _, line = payload.partition(" ")
        if process in ("", str(self._host.process_id)):
            self._inbox.put(partial(self._wake, int(line or 0)))

    def close(self) -> None:
        """Make `run` return once it has nothing left to tell the database."""
        self._closing = True
        self._inbox.put(lambda: self._due.update(dict.fromkeys(self._lines.values())))

    def run(self) -> None:
        while self._inbox or self._has_to_send() or self._waiting or not self._closing:
            self._wait()
            if self._has_to_send() and time.monotonic() >= self._retry_at:
                try:
                    with liveness.attempt():
                        self._sync()
                    self._failures = 0
                except Exception as error:
                    if not isinstance(error, FanoutError):
                        log.exception("limit_client_failed")
                    self._failures += 1
                    self._retry_at = time.monotonic() + reconnect_delay(self._failures)

    def _has_to_send(self) -> bool:
        return bool(self._due or self._news.urgent or self._out_of_step)

    def _wait(self) -> None:
        until = min(self._retry_at if self._has_to_send() else math.inf, self._ask_at, self._tick_at)
        if (seconds := until - time.monotonic()) > 0:
            with suppress(Empty):
                self._inbox.get(timeout=min(seconds, 60))()
        self._read_inbox()
        now = time.monotonic()
        if now >= self._ask_at:
            self._due.update((line, None) for line in self._lines.values() if line.ask_at <= now)
            self._ask_at = min((line.ask_at for line in self._lines.values() if line.ask_at > now), default=math.inf)
        if now >= self._tick_at:
            self._look_over_waiters()

    def _read_inbox(self) -> None:
        while self._inbox:
            self._inbox.get()()

    def _tell(self, permit: Permit, add_news: Callable[[], None]) -> None:
        """After trouble, calls ask for their permits again."""

        def tell() -> None:
            add_news()
            if line := self._lines.get((permit.keys, 0)):
                self._due[line] = None

        if line := self._lines.get((permit.keys, 0)):
            line.room.close()
        self._inbox.put(tell)

    def _room_used(self, line: Line) -> None:
        self._inbox.put(partial(self._ask_by, line, _TICK))

    def _key(self, limit: str, claim: Claim) -> str:
        return f"{limit}/{claim.group}" if self._limits[limit].per_group else limit

    def _line_for(self, permit: Permit, retake: bool) -> Line:
        names = [*permit.outer, *permit.costs] if retake else list(permit.costs)
        identity = tuple(self._key(name, permit.claim) for name in names), len(names) - len(permit.costs)
        if (line := self._lines.get(identity)) is None:
            line = Line(next(self._numbers), *identity, [self._limits[name] for name in names], self._room_used)
            self._lines[identity] = self._by_number[line.number] = line
            self._news.watch(line.keys)
        return line

    def _join(self, permit: Permit, again: bool = False) -> None:
        if again:
            self._leave(permit)
            permit.told = False
        if permit.start.done():  # It has been called off, and may have been released already.
            return
        line = self._line_for(permit, retake=again)
        if line.blocked and permit.outer:
            line = self._line_for(permit, retake=True)
        line.add(permit, first=again)
        self._waiting[permit] = line
        self._tick_at = min(self._tick_at, time.monotonic() + _TICK)
        if line.blocked and not permit.unless_held:
            self._ask_by(line, _POLL / 2)  # Only so that the listings count it.
        else:
            self._due[line] = None

    def _leave(self, permit: Permit) -> None:
        if line := self._granted.pop(permit, None):
            line.hold(permit, -1)
            self._news.ended(permit)
        elif line := self._waiting.pop(permit, None):
            line.remove(permit)
        if line:
            self._due[line] = None

    def _wake(self, number: int) -> None:
        if not number:
            self._out_of_step = self._last_number > 0
            self._due.update(dict.fromkeys(self._lines.values()))
        elif line := self._by_number.get(number):
            line.room.close()
            self._due[line] = None

    def _ask_by(self, line: Line, seconds: float) -> None:
        line.ask_by(seconds)
        self._ask_at = min(self._ask_at, line.ask_at)

    def _sync(self) -> None:
        # Lines that only give permits back go first, so that the others can have those in the same statement.
        lines = sorted(itertools.islice(self._due, _MOST_LINES), key=lambda line: line.waiting > 0)
        heads = [line.head() for line in lines]
        requests = [self._request_for(line, head) for line, head in zip(lines, heads, strict=True)]
        number, sent_at = next(self._numbers), time.monotonic()
        keep = list(self._by_number) if self._out_of_step else None
        with self._news.sending(key for line in lines for key in line.keys) as news:
            reply = store.sync(self._db, self._host.process_id, number, news, requests, keep)
        self._out_of_step = False
        for line in lines:
            del self._due[line]
            line.ask_at = math.inf
        if reply is None:  # Its worker was taken for dead, so no claim stands.
            self._news = PendingNews()
            for line in self._lines.values():
                line.room.close()
            for permit in list(self._waiting):
                permit.resolve(None)
                self._leave(permit)
            return
        previous, heard, answers = reply
        if previous != self._last_number:
            self._wake(0)
        self._last_number = number
        changed = self._news.hear(heard)
        untold = {key for key, each in news.items() if each.started}  # Their ends had to wait for this reply.
        self._read_inbox()
        for line, head, request, answer in zip(lines, heads, requests, answers, strict=True):
            self._grant(line, head, answer, sent_at, heard[line.keys[0]].before[2])
            self._open_room(line, request, answer, sent_at)
            if changed.intersection(line.keys) or (untold.intersection(line.keys) and not answer.room):
                self._due[line] = None
            self._plan(line, request, answer)
        if not any(line.blocked for line in lines):
            # Each grant brings a release and, if the calls are quick, the next request.
            self._inbox.gather(2 * sum(len(answer.answers) for answer in answers if not answer.room), _GATHER)

    def _is_calm(self, line: Line) -> bool:
        lessons = map(self._news.lesson, line.keys)
        return not (self._closing or any(each.outage.failing or each.pace.refusals.calls for each in lessons))

    def _request_for(self, line: Line, head: list[Permit]) -> store.Request:
        if time.monotonic() >= line.used_at + room.LASTS + _TICK or not self._is_calm(line):
            line.room.close()
        started, ended, in_use, spare = line.room.collect()
        for permit in started:
            self._news.started(permit)
            line.used_at = permit.asked_at
        for permit in ended:
            self._news.ended(permit)
        return line.request(head, in_use, spare, self._is_calm(line))

    def _open_room(self, line: Line, request: store.Request, reply: store.Reply, sent_at: float) -> None:
        if reply.room and request.room and self._is_calm(line) and not self._news.urgent:
            line.room.open(request.room, [math.inf if cost is None else cost for cost in reply.room], sent_at)
            self._ask_by(line, room.LASTS + _TICK)
        elif reply.room or request.spare is not None:  # The database keeps a room until it hears that it is closed.
            line.room.close()
            self._due[line] = None

    def _grant(self, line: Line, head: list[Permit], reply: store.Reply, sent_at: float, moment: float) -> None:
        now = time.monotonic()
        # After a slow reply the turn counts as missed. A hold that arrived meanwhile outranks the grants altogether.
        granted_at = sent_at if reply.paced and now - sent_at > STALE_GRANT else now
        usable = not self._news.holds_any(line.keys)
        totals = {key: Mark(*first, moment) for key, first in zip(line.keys, reply.firsts, strict=True)}
        outages = [self._news.lesson(key).outage for key in line.keys[line.retaken :]]
        for permit, answer in zip(head, reply.answers, strict=False):
            marks = advance(totals, permit, answer) if isinstance(answer, int | float) else {}
            if self._waiting.get(permit) is not line or (marks and not usable):
                self._news.unused(permit, marks)
                self._due[line] = None
                continue
            del self._waiting[permit]
            line.remove(permit, served=True)
            if not marks:
                name = answer and line.names[answer[0]]
                permit.resolve(answer and cost_too_high(name, (permit.outer | permit.costs)[name], answer[1]))
                continue
            asked_at = moment - (now - permit.asked_at)
            permit.marks, permit.probe = marks, reply.probe
            permit.doubted = reply.probe or any(outage.failing for outage in outages)
            permit.past_patience = any(outage.has_outlasted_patience(asked_at, moment) for outage in outages)
            self._granted[permit] = line
            line.hold(permit, 1)
            permit.resolve(granted_at + answer)

    def _plan(self, line: Line, request: store.Request, reply: store.Reply) -> None:
        """Decide what becomes of the calls that still wait, and when the line asks again."""
        was_blocked = line.blocked
        line.note(reply)
        if line.blocked and not was_blocked:
            self._tick_at = min(self._tick_at, self._ticked_at + _TICK / 5)
            for permit in [permit for permit in line if permit.outer and not line.retaken]:
                self._leave(permit)
                self._join(permit)
        if held := [key for key in line.keys if reply.probe and self._news.lesson(key).outage.since is not None]:
            for permit in [permit for permit in line if permit.unless_held]:
                permit.resolve(Held(held[0].partition("/")[0]))
                self._leave(permit)
        if line.blocked:
            # A line loses its turn among processes after 3 s of silence. Thousands of groups cannot all ask so often.
            poll = _POLL + min(len(self._lines) / _POLLS_A_SECOND, math.inf if line.can_doze else 1.5)
            self._ask_by(line, poll if reply.retry_in is None else min(reply.retry_in, poll))
        elif line.waiting:
            self._due[line] = None
        elif not (line.in_use or request.in_use or reply.room or line in self._due):
            del self._lines[line.keys, line.retaken], self._by_number[line.number]
            self._news.forget(line.keys)

    def _look_over_waiters(self) -> None:
        draining = self._host.shared.draining
        staying = []
        for permit, line in self._waiting.items():
            # A drain lets a run through a limit that is free: handing it back would waste what it has done.
            if permit.claim.must_stop(draining and bool(line.blocked or self._failures)):
                permit.resolve(None)
            else:
                staying.append((permit.claim, line))
        if (waiters := Waiters.among(staying)) != self._waiters:
            self._waiters = waiters
            self._on_waiters(waiters)
        self._ticked_at = time.monotonic()
        self._tick_at = self._ticked_at + _TICK if self._waiting else math.inf
