"""One turn of a root's collector: follow its open orders, bring in those that have ended, and make new ones."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any

from fanout_core.model import grading
from fanout_core.model.encoding import describe
from fanout_core.model.errors import DatabaseUnavailable, Interrupted
from fanout_core.model.response import HttpError
from fanout_core.model.states import Outcome
from fanout_core.providers.economy.deferring import PUT_RIGHT
from fanout_core.providers.economy.kinds import Kind
from fanout_core.providers.economy.protocol import Missing, Protocol, Unsure, custom_id
from fanout_core.providers.economy.results import Results
from fanout_core.providers.provider import BadKey, Provider
from fanout_core.runtime.run.run import Run
from fanout_core.store.connection.database import patiently
from fanout_core.store.run import orders
from fanout_core.store.run.orders import Order, Pile

# These are multiples of the job's backoff.
_LONGEST_GAP = 60
_PATIENCE = 30  # For more requests to join a batch.

_LEAST_BACKOFF = 0.01
_LEAST_QUIET = 10.0
_LONGEST_WAIT = 3600.0  # For more requests, while they keep coming.
_TURN = 60.0  # After so many seconds it begins nothing more, and comes back at once.
# An order that nobody wants is left once it has this age, and has been out of reach for so many turns in a row.
_GIVE_UP, _OUT_OF_REACH = 48 * 3600.0, 30


class _Unable(Exception):
    """Only a user can put this right."""


@dataclass
class _Memory:
    """What one turn leaves for the next. Losing it costs only time."""

    idle: int = 0  # Turns since anything changed.
    unordered: int = 0
    trouble: str | None = None
    room: dict[str, int] = field(default_factory=dict)  # By kind, the bytes that a full queue seems to take.
    failing: dict[str, int] = field(default_factory=dict)  # By label, the turns in a row that have failed at an order.


class Collector:
    def __init__(self, run: Run, providers: Mapping[str, Provider]) -> None:
        self._run = run
        self._db = run.session.db
        self._root = run.task.id
        self._providers = providers
        self._backoff = max(run.job.policy.backoff, _LEAST_BACKOFF)
        self._memory = _Memory(**json.loads(run.claim.data or "{}"))
        self._told, self._memory.trouble = self._memory.trouble, None
        self._failing, self._memory.failing = self._memory.failing, {}
        self._until = time.monotonic() + _TURN
        self._out: list[Order] = []
        self._held: set[str] = set()  # The kinds of which it orders no more in this turn.

    def take_turn(self) -> None:
        memory = self._memory
        memory.idle += 1
        full_price_in = None
        with suppress(DatabaseUnavailable):
            self._out = orders.of_root(self._db, self._root)
            for order in list(self._out):
                with self._trying(order.kind, order):
                    self._follow(order)
            full_price_in = self._order_round()
        gap = self._backoff * min(2.0 ** min(memory.idle, 32), _LONGEST_GAP)
        if full_price_in is not None and full_price_in > 0:
            gap = min(gap, full_price_in)
        self._run.claim.conclude(Outcome.PARKED, json.dumps(asdict(memory)), gap if self._has_time() else None)

    def _follow(self, order: Order) -> None:
        if not order.collected:
            provider, api = self._reach(order.kind)
            if not order.batch:
                self._look_for(api, order)
            if order.batch and not order.collected:
                self._poll(api, order, Results(self._run, provider, api, order))
        if order.collected:
            self._finish(order)

    def _look_for(self, api: Protocol, order: Order) -> None:
        """Its order was cut off. It is made again only once the provider has had time to show that it has none."""
        if order.sent_at is None:
            orders.end(self._db, order, unsent=True)
            return
        with suppress(Unsure):
            orders.note_batch(self._db, order, api.find(order, orders.known_batches(self._db)))
            if order.batch is None and (order.missed_for or 0) > api.shows_within:
                orders.end(self._db, order)

    def _poll(self, api: Protocol, order: Order, results: Results) -> None:
        batch = api.look(order)
        if not batch.ended:
            orders.keep(self._db, order)
            if order.unwanted and not batch.cancelling:
                with suppress(HttpError):  # It may be about to end, and the next turn tries again.
                    api.cancel(order)
                    self._memory.idle = 0
            return
        results.store(chain.from_iterable(map(api.results, batch.paths)))
        results.refuse(batch.bad_lines)
        results.store_missing(at_fault=not batch.cut_short)
        if why := results.pauses or (batch.refusal and f"it turned a batch away: {batch.refusal:.300}"):
            self._pause(order.kind, why)
        elif batch.full:
            self._note_full(order)
        else:
            self._memory.idle = 0
            if order.kind in self._memory.room:
                self._memory.room[order.kind] *= 2
            self._say(f"collected the batch {order.batch}")
        orders.end(self._db, order)

    def _finish(self, order: Order, *, last_try: bool = False) -> None:
        """Hand back the requests that it still has, and delete what the provider has of it."""
        while requests := orders.open_requests(self._db, order):
            orders.answer(self._db, order, [orders.Result(request, "again") for request in requests])
        try:
            self._reach(order.kind)[1].clean(order)
        except Exception as error:
            if not (last_try or (isinstance(error, HttpError) and _is_lasting(error))):
                raise
            if order.note:
                self._say(f"could not delete all the files of the batch {order.batch}: {_text(error)}", "warning")
        orders.forget(self._db, order)
        self._out.remove(order)

    def _order_round(self) -> float | None:
        """Returns the seconds until the rest is sent at full price."""
        found = orders.round_of(self._db, self._root)
        if (unordered := sum(pile.calls for pile in found.piles)) != self._memory.unordered and not self._held:
            self._memory.idle = 0
        self._memory.unordered = unordered
        if found.full_price_in is not None and found.full_price_in <= 0:
            while orders.release(self._db, self._root):
                pass
        # Open orders will bring more requests, so a batch that is not full waits for them too, for a while.
        last = found.complete and all(order.collected for order in self._out)
        for pile in found.piles if found.may_order else ():
            with self._trying(pile.kind):
                self._order_pile(pile, last)
        return found.full_price_in

    def _order_pile(self, pile: Pile, last: bool) -> None:
        protocol = Kind.load(pile.kind).protocol
        due = last or pile.quiet_for > max(_PATIENCE * self._backoff, _LEAST_QUIET) or pile.waited > _LONGEST_WAIT
        calls, size = pile.calls, pile.bytes
        while calls > 0 and pile.kind not in self._held and self._has_time():
            most, out = protocol.most_bytes, self._bytes_out(pile.kind)
            if room := self._memory.room.get(pile.kind):
                most = min(most, room - out)
                if out and most < min(room // 2, protocol.most_bytes):
                    return
            if not (due or size >= most or calls * pile.weight >= protocol.most_weight * pile.calls):
                return
            provider, api = self._reach(pile.kind)
            token = self._run.claim.token
            if not (order := orders.gather(self._db, self._root, token, pile.kind, protocol.most_weight, most, due)):
                return
            self._out.append(order)
            self._send(api, order, Results(self._run, provider, api, order))
            calls, size = calls - order.calls, size - order.bytes

    def _send(self, api: Protocol, order: Order, results: Results) -> None:
        """If it is not known whether the provider has made the batch, the order stays for a later turn to look for."""

        def lines() -> Iterator[bytes]:
            for page in orders.bodies(self._db, order):
                if self._run.session.host.shared.draining:
                    raise Interrupted
                yield "".join(api.line(api.endpoint, custom_id(order.label, n), body) for n, body in page).encode()

        def commit(note: Any) -> None:
            if not orders.send(self._db, self._root, self._run.claim.token, order, note):
                raise Interrupted
            order.note = note

        try:
            batch = api.order(order, lines(), commit)
        except HttpError as error:
            if error.status >= 500 or error.status == 408:
                raise
            results.refuse(bad_lines := api.turned_away(error))
            orders.end(self._db, order)
            self._finish(order)
            if error.status in (413, 429) and not grading.grade(error).spent:
                self._note_full(order)
            elif bad_lines:
                self._memory.idle = 0
            else:
                raise _Unable(f"it refused a batch with {error}") from None
            self._held.add(order.kind)
        else:
            patiently(lambda: orders.note_batch(self._db, order, batch))
            self._say(f"ordered {order.calls:,} calls from {Kind.load(order.kind).provider}, as its batch {batch}")

    def _note_full(self, order: Order) -> None:
        """Wait for the others that are out or, if there are none, try half as much."""
        others = self._bytes_out(order.kind) - (0 if order.collected else order.bytes)
        self._memory.room[order.kind] = max(others, order.bytes // 2)
        self._memory.trouble = "the provider's queue of batches is full, so the rest is ordered later"
        self._held.add(order.kind)

    def _bytes_out(self, kind: str) -> int:
        return sum(order.bytes for order in self._out if order.kind == kind and not order.collected)

    def _reach(self, kind: str) -> tuple[Provider, Protocol]:
        known = Kind.load(kind)
        provider = self._providers.get(known.provider)
        if not (provider and provider.url and provider.api_key):
            raise _Unable("the app does not declare it with a `url` and an `api_key`")
        try:
            return provider, known.protocol(provider, known.endpoint, known.headers)
        except BadKey as error:
            raise _Unable(str(error)) from None
        except Exception as error:
            raise _Unable(f"its `api_key` raised {type(error).__name__}") from None

    @contextmanager
    def _trying(self, kind: str, order: Order | None = None) -> Iterator[None]:
        """No trouble with a provider is an item's fault. What passes is waited out, and the rest pauses the task."""
        try:
            yield
        except DatabaseUnavailable:
            raise
        except Exception as error:
            self._held.add(kind)
            text, gone = _text(error), isinstance(error, Missing)
            self._memory.trouble = text
            if order:
                turns = self._memory.failing[order.label] = self._failing.get(order.label, 0) + 1
                gone = gone or (order.age > _GIVE_UP and turns > _OUT_OF_REACH)
            lasting = _is_lasting(error) or grading.grade(error).spent
            if order and ((order.unwanted and gone) or (lasting and orders.is_expendable(self._db, order))):
                self._say(f"gave up on the batch {order.batch}: {text}", "error")
                self._finish(order, last_try=True)
            elif lasting:
                if order is None or orders.is_open(self._db, order):  # Or another task's collector has it in.
                    self._pause_at(kind, order, text)
            elif text != self._told:
                self._say(f"the provider {Kind.load(kind).provider} is tried again later: {text}", "warning")

    def _pause_at(self, kind: str, order: Order | None, text: str) -> None:
        """A batch's answers may be paid for, so only the user can give them up."""
        if not (order and order.sent_at):
            self._pause(kind, text)
            return
        self._pause(
            kind,
            f"{f'its batch {order.batch}' if order.batch else 'the search for a batch'} gave {text}",
            "if the key has changed, use one of the project that ordered it, and resume; if the batch is lost, "
            f"`fanout resume {self._root} --reorder` or task.resume(reorder=True) asks its calls again, "
            "so that they may be paid for twice",
        )

    def _pause(self, kind: str, why: str, advice: str = PUT_RIGHT) -> None:
        self._held.add(kind)
        self._memory.trouble = f"{why}; {advice}"  # A closed task cannot pause.
        unable = f"it has economy, but cannot use the batch API of the provider {Kind.load(kind).provider!r}"
        orders.pause(self._db, self._root, f"{unable}: {why}; {advice}")

    def _has_time(self) -> bool:
        return time.monotonic() < self._until

    def _say(self, text: str, level: str = "info") -> None:
        self._run.session.log(self._run.claim, text, {}, level)


def _text(error: Exception) -> str:
    return str(error) if isinstance(error, _Unable | HttpError) else describe(error)


def _is_lasting(error: Exception) -> bool:
    """Whether a later try would fare no better. A redirect that was not followed is such an error too."""
    redirected = isinstance(error, HttpError) and error.status < 400
    return redirected or isinstance(error, _Unable) or grading.grade(error).kind == "permanent"
