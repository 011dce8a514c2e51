"""Economy's requests, and the orders that take them to a provider. See requests.sql and orders.sql."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from fanout_core.store.connection.arrays import columns, plain, texts
from fanout_core.store.connection.caller_transaction import CallerTransaction
from fanout_core.store.connection.database import BY_INDEX, Database, Executor

Verdict = Literal["answered", "refused", "fault", "again"]

PAGE = 500
PAGE_BYTES = 4 * 1024 * 1024


class Left(NamedTuple):
    """A request as a run leaves it. `kind` and `about` are JSON."""

    name: str
    kind: str
    about: str
    body: str
    shown: str | None


@dataclass
class Order:
    """`batch` is the provider's id for it. `sent_at` is a Unix time, and `age` and `missed_for` are seconds."""

    id: int
    kind: str
    label: str
    calls: int
    bytes: int
    note: Any
    batch: str | None
    collected: bool
    age: float
    sent_at: float | None
    missed_for: float | None
    unwanted: bool


class Pile(NamedTuple):
    """The unordered requests of one kind, with the seconds since the last and the first of them came."""

    kind: str
    calls: int
    weight: int
    bytes: int
    quiet_for: float
    waited: float


class Round(NamedTuple):
    piles: list[Pile]
    complete: bool
    may_order: bool
    full_price_in: float | None


class Result(NamedTuple):
    """What came of a request. The last three are JSON: the answer, its record and what it spent."""

    request: int
    verdict: Verdict
    value: str | None = None
    call: str | None = None
    amounts: str | None = None


def set_economy(db: Database | CallerTransaction, task_id: int, seconds: float) -> None:
    db.write("SELECT fanout.set_economy(%(id)s, %(seconds)s)", {"id": task_id, "seconds": seconds})


def leave(db: Database, runs: Sequence[tuple[Any, ...]]) -> None:
    """Each run is a message id, a token, a root and a list of Left."""
    rows: list[tuple[Any, ...]] = []
    size = 0
    for number, (message_id, token, root, requests) in enumerate(runs, 1):
        rows += [(root, message_id, token, *request) for request in requests]
        size += sum(len(request.body) for request in requests)
        if size > PAGE_BYTES or number == len(runs):
            db.write(
                """SELECT fanout.leave_requests(
                       %(roots)s, %(ids)s, %(tokens)s, %(names)s, %(kinds)s, %(about)s, %(bodies)s, %(shown)s)""",
                columns(
                    rows,
                    roots=plain,
                    ids=plain,
                    tokens=plain,
                    names=texts,
                    kinds=texts,
                    about=texts,
                    bodies=texts,
                    shown=texts,
                ),
            )
            rows, size = [], 0


def of_root(db: Executor, root: int) -> list[Order]:
    return [Order(**row) for (row,) in db.rows("SELECT fanout.orders_of(%(root)s)", {"root": root})]


def round_of(db: Executor, root: int) -> Round:
    [(found,)] = db.rows("SELECT fanout.round_of(%(root)s)", {"root": root})
    return Round(**found | {"piles": [Pile(**pile) for pile in found["piles"]]})


def release(db: Database, root: int) -> bool:
    return bool(db.write("SELECT fanout.release_requests(%(root)s)", {"root": root})[0][0])


def gather(db: Database, root: int, token: int, kind: str, weight: int, size: int, last: bool) -> Order | None:
    [(found,)] = db.write(
        "SELECT fanout.gather_order(%(root)s, %(token)s, %(kind)s, %(weight)s, %(size)s, %(last)s)",
        {"root": root, "token": token, "kind": kind, "weight": weight, "size": size, "last": last},
    )
    return Order(**found) if found else None


def bodies(db: Executor, order: Order) -> Iterator[list[tuple[int, str]]]:
    """The id and the body of each of its requests, in order, a page at a time."""
    after = 0
    while page := db.rows(
        f"""{BY_INDEX} SELECT id, body FROM (
                SELECT id, body, sum(bytes) OVER (ORDER BY id) - bytes AS before FROM fanout.request
                WHERE order_id = %(order)s AND id > %(after)s ORDER BY id LIMIT {PAGE}) sized
            WHERE before < {PAGE_BYTES} ORDER BY id""",
        {"order": order.id, "after": after},
    ):
        yield page
        after = page[-1][0]


def open_requests(db: Executor, order: Order, limit: int | None = PAGE) -> list[int]:
    """The first of the requests that it still has."""
    rows = db.rows(
        f"{BY_INDEX} SELECT id FROM fanout.request WHERE order_id = %(order)s ORDER BY id LIMIT %(limit)s",
        {"order": order.id, "limit": limit},
    )
    return [request for (request,) in rows]


def about(db: Executor, order: Order, requests: Sequence[int]) -> dict[int, dict[str, Any]]:
    """What was left with each of these requests that it still has, and their `faults` so far."""
    rows = db.rows(
        f"""{BY_INDEX} SELECT id, about || jsonb_build_object('faults', faults) FROM fanout.request
            WHERE id = ANY (%(ids)s) AND (order_id = %(order)s) IS TRUE""",
        {"order": order.id, "ids": plain(requests)},
    )
    return dict(rows)


def answer(db: Database, order: Order, results: Sequence[Result]) -> set[int]:
    """Returns the requests that had no result yet."""
    [(stored,)] = db.write(
        "SELECT fanout.answer_requests(%(order)s, %(ids)s, %(verdicts)s, %(values)s, %(calls)s, %(amounts)s)",
        columns(results, ids=plain, verdicts=texts, values=texts, calls=texts, amounts=texts) | {"order": order.id},
    )
    return set(stored)


def send(db: Database, root: int, token: int, order: Order, note: object) -> bool:
    values = {"root": root, "token": token, "order": order.id, "note": json.dumps(note)}
    return bool(db.write("SELECT fanout.send_order(%(root)s, %(token)s, %(order)s, %(note)s)", values)[0][0])


def note_batch(db: Database, order: Order, batch: str | None) -> None:
    """Store the provider's id for it or, with None, that a search has not found it. Another collector's may have."""
    rows = db.write(
        """UPDATE fanout.provider_order SET
               batch = coalesce(batch, %(batch)s), missed_at = coalesce(missed_at, clock_timestamp())
           WHERE id = %(order)s RETURNING batch""",
        {"order": order.id, "batch": batch},
    )
    order.batch = rows[0][0] if rows else batch


def let_go(db: Database, root: int) -> None:
    """Have a root's collector look at its orders now, and give up those that are out of reach."""
    db.write(
        """WITH t AS MATERIALIZED (SELECT task FROM fanout.task WHERE id = %(root)s FOR NO KEY UPDATE), marked AS (
               UPDATE fanout.provider_order SET expendable = true FROM t
               WHERE %(root)s IN (root_id, heir_id) AND NOT collected RETURNING 1)
           SELECT fanout.wake_collector(task) FROM t WHERE EXISTS (SELECT FROM marked)""",
        {"root": root},
    )


def keep(db: Database, order: Order) -> None:
    """It is within reach after all."""
    db.write("UPDATE fanout.provider_order SET expendable = false WHERE id = %(id)s AND expendable", {"id": order.id})


def is_expendable(db: Executor, order: Order) -> bool:
    return bool(db.rows("SELECT 1 FROM fanout.provider_order WHERE id = %(id)s AND expendable", {"id": order.id}))


def known_batches(db: Executor) -> set[str]:
    return {batch for (batch,) in db.rows("SELECT batch FROM fanout.provider_order WHERE batch IS NOT NULL")}


def is_open(db: Executor, order: Order) -> bool:
    return bool(db.rows("SELECT 1 FROM fanout.provider_order WHERE id = %(id)s AND NOT collected", {"id": order.id}))


def end(db: Database, order: Order, *, unsent: bool = False) -> bool:
    [(ended,)] = db.write("SELECT fanout.end_order(%(order)s, %(unsent)s)", {"order": order.id, "unsent": unsent})
    order.collected = bool(ended)
    return order.collected


def forget(db: Database, order: Order) -> None:
    db.write("SELECT fanout.forget_order(%(order)s)", {"order": order.id})


def pause(db: Database, root: int, reason: str) -> None:
    db.write("SELECT fanout.pause_task(%(root)s, %(reason)s)", {"root": root, "reason": reason})
