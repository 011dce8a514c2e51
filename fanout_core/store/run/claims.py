"""Claiming and settling messages, and what a running handler writes under its claim."""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import psycopg2
from psycopg2 import errors

from fanout_core.model.states import Outcome
from fanout_core.store.connection.arrays import columns, plain, texts
from fanout_core.store.connection.database import Database

MANAGER, ON_FINISH, ON_ITEM, ON_PAUSE = -1, -2, -3, -5  # The positions of a task's control messages.

# What the database says of a value that it cannot store. Any other error is its own, and passes or is repaired.
VALUE_ERRORS = (
    psycopg2.DataError,
    psycopg2.IntegrityError,
    errors.ProgramLimitExceeded,
    errors.StatementTooComplex,
    ValueError,
)

_DEADLINE = 10.0  # Seconds. Nothing starts in a process while its dispatcher waits.
_SETTLEMENTS = "%(ids)s, %(tokens)s, %(tasks)s, %(positions)s, %(outcomes)s, %(payloads)s, %(delays)s"


class Owner(NamedTuple):
    """A process, in the epoch that began when it last attached."""

    worker: int
    process: int
    epoch: int


class Settlement(NamedTuple):
    """`payload` is a result as JSON, an error's text or, for an ordinary actor, the changed message."""

    message_id: str
    token: int
    task_id: int | None
    position: int | None
    outcome: Outcome
    payload: str | None = None
    delay: float | None = None


class Actors(NamedTuple):
    """The actors to claim for: control actors, such as managers and hooks, and those that count against a cap."""

    control: Sequence[str]
    work: Sequence[str]


class ClaimRequest(NamedTuple):
    """A queue to claim from; see fanout.claim."""

    queue: str
    spare: int
    freed: int
    room: int | None = None
    own: bool = False


class QueueReport(NamedTuple):
    """What a claim learned of its queue; see fanout.claim."""

    queue: str
    more: bool
    again: bool | None
    ask_in: float | None
    capped: bool | None
    lease_left: float | None


class ClaimedTask(NamedTuple):
    """A claim's task. `params` stays text until a handler asks, so that each gets a copy of its own."""

    id: int
    params: str
    remote: bool
    salt: str
    frozen: bool
    listed: int
    undispatched: int
    group: str = ""  # A task with no group has a name for its own.
    with_steps: Collection[int] = ()  # The positions of the claimed items that have stored steps.
    spent_names: Collection[str] | None = None
    depth: int = 0  # How many ancestors it has.
    trace: str | None = None  # Its submitter's OpenTelemetry context.
    refresh: Collection[str] | None = None  # The steps that all its items compute afresh.
    inherits: bool = False  # Its manager has earlier tasks' answers to copy.
    root: int = 0
    budget_names: Collection[str] | None = None  # Those of its root's budget.
    economy: bool = False  # Its calls to models wait for their providers' batches.


class Reply(NamedTuple):
    """A claim: id, token, queue, actor, task, position, attempt, deferrals, waited, key, data, leader, edits, large.

    An ordinary actor's data is its encoded message. `leader` is the token of the claim in whose batch it runs.
    `edits` is null, or how often the item's data was replaced and how often each of its steps was refreshed.
    `large` says that the data was left out, for the run to fetch.
    """

    reports: list[QueueReport]
    dry: list[str]  # Queues with no messages.
    claims: list[tuple[Any, ...]]
    tasks: dict[int, ClaimedTask]


class LogLine(NamedTuple):
    task_id: int
    message_id: str
    token: int
    json: str


def settle_and_claim(
    db: Database,
    owner: Owner,
    settlements: Sequence[Settlement],
    asks: Sequence[ClaimRequest],
    actors: Actors,
    free_threads: int,
    avoid: Collection[tuple[str, str]] = (),
) -> Reply:
    """Record the outcomes, then claim for the free threads. `avoid` pairs queues with groups to leave alone."""
    avoided: dict[str, dict[str, None]] = {}
    for queue, group in avoid:
        avoided.setdefault(queue, {})[group] = None
    values = columns(asks, queues=texts, spares=plain, freed=plain, rooms=plain, own=plain) | {
        "control": texts(actors.control),
        "work": texts(actors.work),
        "avoid": json.dumps(avoided),
        "free_threads": free_threads,
    }
    [(reports, dry, claims, tasks)] = db.rows(
        f"""CALL fanout.settle_and_claim(%(worker)s, %(process)s, %(epoch)s, {_SETTLEMENTS},
                %(queues)s, %(spares)s, %(freed)s, %(rooms)s, %(own)s,
                %(control)s, %(work)s, %(free_threads)s, %(avoid)s)""",
        values | owner._asdict() | _columns(settlements),
        deadline=_DEADLINE,
    )
    return Reply(
        [QueueReport(*report) for report in reports],
        dry,
        list(zip(*claims or (), strict=True)),
        {task[0]: ClaimedTask(*task) for task in tasks or ()},
    )


def settle(db: Database, settlements: Sequence[Settlement]) -> None:
    """Record each outcome whose claim stands."""
    db.write(f"SELECT fanout.settle({_SETTLEMENTS})", _columns(settlements), deadline=_DEADLINE)


def _columns(settlements: Sequence[Settlement]) -> dict[str, str]:
    return columns(
        settlements, ids=plain, tokens=plain, tasks=plain, positions=plain, outcomes=texts, payloads=texts, delays=plain
    )


def attach(db: Database, owner: Owner, held: Collection[int]) -> bool:
    """Begin a new epoch and release the process's claims other than `held`. False if its worker has no lease."""
    return bool(
        db.write(
            "SELECT fanout.attach_process(%(worker)s, %(process)s, %(epoch)s, %(held)s)",
            owner._asdict() | {"held": plain(held)},
            deadline=_DEADLINE,
        )[0][0]
    )


def wanted(db: Database, message_ids: Collection[str]) -> dict[int, bool]:
    """The tokens of these messages' claims, leaving out those whose task is being cancelled.

    Each says whether its task is paused by its budget.
    """
    rows = db.rows(
        """SELECT token, t.paused_by IS NOT DISTINCT FROM 'budget' FROM fanout.queue q
               LEFT JOIN LATERAL (
                   SELECT state, (SELECT paused_by FROM fanout.task WHERE id = coalesce(own.root_id, own.id))
                   FROM fanout.task own WHERE id = q.task_id LIMIT 1) t ON true
           WHERE message_id = ANY (%(ids)s) AND t.state IS DISTINCT FROM 'cancelling'""",
        {"ids": plain(message_ids)},
        deadline=_DEADLINE,
    )
    return dict(rows)


def record_logs(db: Database, lines: Sequence[LogLine]) -> None:
    db.write(
        "SELECT fanout.record_logs(%(tasks)s, %(ids)s, %(tokens)s, %(lines)s)",
        columns(lines, tasks=plain, ids=plain, tokens=plain, lines=texts),
        deadline=_DEADLINE,
    )
