"""Providers' calls: their reservations under a budget, discarding their answers, and reading their record."""

import json
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from fanout_core.model import money
from fanout_core.model.calls import Answer, Call
from fanout_core.store.connection.arrays import columns, plain, texts
from fanout_core.store.connection.database import Database, Executor
from fanout_core.store.run.steps import MARK

PAGE_BYTES = 4 * 1024 * 1024
_HELD_BY = f"{MARK}held by "  # With the position of an item that holds answers of a batch which this one was in.


class Cursor(NamedTuple):
    """The place of a call in its task's record. Items come in order, after the task's listing and hooks."""

    position: int = -(2**31)
    at: str = ""
    name: str = ""

    def just_before(self) -> "Cursor":
        """The place that this call comes next after, even once it has been discarded and so renamed."""
        return self._replace(name=self.name.partition(MARK)[0][:-1])


def reserve(db: Database, requests: Sequence[tuple[Any, ...]]) -> list[bool | None]:
    """Each is a message id, a token, a root, the call's number, its amounts and its `needs`: see fanout.reserve."""
    [(answers,)] = db.write(
        "SELECT fanout.reserve(%(roots)s, %(ids)s, %(tokens)s, %(numbers)s, %(amounts)s, %(needs)s)",
        columns(requests, ids=plain, tokens=plain, roots=plain, numbers=plain, amounts=_amounts, needs=plain),
    )
    return list(answers)


def _amounts(column: Sequence[money.Amounts | None]) -> str:
    return texts([None if each is None else json.dumps(each, default=float) for each in column])


def discard(db: Database, answers: Sequence[tuple[Any, ...]]) -> None:
    """Each is a message id, a token, the answer's name and its new name."""
    db.write(
        "SELECT fanout.discard_answers(%(ids)s, %(tokens)s, %(names)s, %(new_names)s)",
        columns(answers, ids=plain, tokens=plain, names=texts, new_names=texts),
    )


def note_holder(db: Database, runs: Sequence[tuple[Any, ...]]) -> None:
    """Each is a message id, a token, the positions that are to note its item, and those that are to forget any.

    Then come the names of the answers that no other item may take over, and whether its own item loses them too.
    """
    for message_id, token, noting, forgetting, tied, lost in runs:
        db.write(
            """WITH m AS (SELECT task_id, position FROM fanout.queue WHERE message_id = %(id)s AND token = %(token)s),
               tied AS (
                   UPDATE fanout.step SET call = call || jsonb_build_object('tied', true),
                       name = CASE WHEN %(lost)s THEN fanout.off_replay(name) ELSE name END,
                       cache = CASE WHEN NOT %(lost)s THEN cache END
                   WHERE (task_id, position) = (SELECT * FROM m) AND name = ANY (%(tied)s::text[])),
               forgotten AS (
                   DELETE FROM fanout.step WHERE task_id = (SELECT task_id FROM m)
                       AND position = ANY (%(forgetting)s::integer[]) AND starts_with(name, %(mark)s))
               INSERT INTO fanout.step (task_id, position, name, value)
               SELECT task_id, other, %(mark)s || position, to_json(position)
               FROM m, unnest(%(noting)s::integer[]) other ON CONFLICT DO NOTHING RETURNING 1""",
            {"id": message_id, "token": token, "mark": _HELD_BY, "tied": texts(tied), "lost": lost}
            | {"noting": plain(noting), "forgetting": plain(forgetting)},
        )


def find_holders(db: Database, runs: Sequence[tuple[Any, ...]]) -> list[list[int]]:
    """For each message id, token and list of positions: the other items that may hold answers of those."""
    query = """SELECT DISTINCT holder FROM fanout.queue q JOIN fanout.step s USING (task_id), LATERAL (
                   SELECT CASE WHEN starts_with(name, %(mark)s) THEN value::text::integer
                       WHEN call IS NOT NULL THEN s.position END) found(holder)
               WHERE message_id = %(id)s AND s.position = ANY (%(members)s::integer[]) AND holder <> q.position"""
    return [
        [holder for (holder,) in db.rows(query, {"id": message_id, "members": plain(members), "mark": _HELD_BY})]
        for message_id, _, members in runs
    ]


def take_over(db: Database, answers: Sequence[tuple[Any, ...]]) -> list[str | None]:
    """For each message id, token, list of holders and name: move that answer to the message's item, and give it."""
    query = """WITH m AS (SELECT task_id, position FROM fanout.queue WHERE message_id = %(id)s AND token = %(token)s),
               own AS (SELECT value FROM m JOIN fanout.step USING (task_id, position) WHERE name = %(name)s),
               moved AS (
                   UPDATE fanout.step SET position = (SELECT position FROM m)
                   WHERE NOT EXISTS (SELECT FROM own) AND ctid = (
                       SELECT ctid FROM fanout.step WHERE task_id = (SELECT task_id FROM m)
                           AND position = ANY (%(holders)s::integer[]) AND name = %(name)s AND NOT call ? 'tied'
                       LIMIT 1 FOR UPDATE SKIP LOCKED)
                   RETURNING value)
               SELECT coalesce((SELECT value FROM own), (SELECT value FROM moved))::text"""
    return [
        db.write(query, {"id": message_id, "token": token, "holders": plain(holders), "name": name})[0][0]
        for message_id, token, holders, name in answers
    ]


def page(
    db: Executor, task_id: int, after: Cursor, limit: int, position: int | None = None, *, bodies: bool = True
) -> list[tuple[Cursor, Call, int]]:
    """The next calls of a task, or of the item at `position`, with their sizes. Bodies end a page after 4 MiB."""
    rows = db.rows(
        """WITH next AS MATERIALIZED (
               SELECT position, call ->> 'at' COLLATE "C" AS at, name, call, request, value FROM fanout.step
               WHERE task_id = %(task)s AND position BETWEEN greatest(%(position)s, %(only)s) AND %(last)s
                   AND call IS NOT NULL
                   AND (position, call ->> 'at' COLLATE "C", name) > (%(position)s, %(at)s, %(name)s)
               ORDER BY 1, 2, 3 LIMIT %(limit)s)
           SELECT position, at, name, call, CASE WHEN %(bodies)s THEN request END,
               CASE WHEN %(bodies)s THEN value::text ELSE 'null' END,
               (SELECT key FROM fanout.item WHERE task_id = %(task)s AND position = sized.position)
           FROM (
               SELECT *, sum((call -> 'bytes')::bigint) OVER (ORDER BY position, at, name) - (call -> 'bytes')::bigint
                   AS bytes_before
               FROM next) sized
           WHERE bytes_before < %(bytes)s OR NOT %(bodies)s ORDER BY 1, 2, 3""",
        after._asdict()
        | {"task": task_id, "only": position, "last": 2**31 - 1 if position is None else position}
        | {"limit": limit, "bytes": PAGE_BYTES, "bodies": bodies},
    )
    return [(Cursor(*row[:3]), to_call(str(task_id), row[6], *row[3:6]), row[3]["bytes"]) for row in rows]


def to_call(task_id: str, key: str | None, record: dict[str, Any], request: Any, value: str) -> Call:
    return Call(
        provider=record["provider"],
        model=record["model"],
        request=request,
        response=None if value == "null" else Answer.load(value).shown(),
        tokens=record["tokens"],
        usd=None if record["usd"] is None else Decimal(record["usd"]),
        seconds=record["seconds"],
        at=datetime.fromisoformat(record["at"]),
        request_id=record["request_id"],
        reused=record.get("reused", False),
        discarded=record.get("discarded", False),
        url=record["url"],
        status=record["status"],
        task_id=task_id,
        key=key,
    )


def next_subtask(db: Executor, task_id: int, after: int, position: int | None) -> int:
    """The id of the next subtask of a task, or of its item at `position`, or 0."""
    [(subtask,)] = db.rows(
        """SELECT coalesce(min(id), 0) FROM fanout.task WHERE parent_id = %(task)s AND id > %(after)s
               AND (%(position)s IS NULL OR ancestor_positions[cardinality(ancestors)] = %(position)s)""",
        {"task": task_id, "after": after, "position": position},
    )
    return int(subtask)
