"""Taking and releasing limits. A limit's key is its name or, for one group's bounds, "name/group"."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fanout_core.store.connection import arrays
from fanout_core.store.connection.database import Database


@dataclass
class News:
    """What a process has to tell of a key. runtime/limits/report.py describes the ends of calls."""

    hold: float = 0  # Nothing is granted for this many seconds.
    started: int = 0  # Calls that started in a room.
    owed: float = 0  # Their cost, and real costs less their estimates.
    answered: int = 0  # The number of the latest call that the provider answered.
    ends: list[Any] = field(default_factory=list)
    error: str = ""  # The latest outage error,
    item: str = ""  # and the message whose call met it.
    lesson: dict[str, Any] | None = None


class Unread(NamedTuple):
    """A key's reports that nobody has learned from yet, and its state before them. Times are seconds of the epoch."""

    version: int
    reports: list[Any]
    memory: dict[str, Any] | None
    reopened_after: int
    declared: float | None  # The rate in force, in a second.
    rate: float | None  # The pace that was found.
    since: float | None  # The start of its outage, to which the others belong.
    patient_until: float
    probe_at: float
    gap: float


class Heard(NamedTuple):
    before: tuple[int, float, float]  # The key's calls and their cost before the news, and the time.
    unread: Unread | None  # None if the key is calm.


class Request(NamedTuple):
    """A line's counts, and the calls at its head, whose `costs` follow one another with one for each key.

    The first `retaken` keys give their rate and no permit. A cost is refused if it is above both its key's `most` and
    the rate in force. `tasks` counts the waiting items. With `insist`, the line keeps its turn at the keys before the
    one that blocks it. `spare` is the unused permits of its room, if it has one, and `room` the size that it asks for.
    """

    number: int
    keys: Sequence[str]
    retaken: int
    most: Sequence[float | str]
    patience: Sequence[float]
    bursts: Sequence[float]
    in_use: int
    probing: int
    waiting: int
    tasks: Mapping[int | None, int]
    insist: bool
    ids: Sequence[str]
    tokens: Sequence[int]
    costs: Sequence[float]
    spare: int | None = None
    room: int | None = None


class Reply(NamedTuple):
    """`answers` has an entry for each call before the first that must wait.

    It is the seconds until the call may start, None if its claim no longer stands, or the index and the rate of a key
    that its cost can never fit. The four fields from `blocker` describe the first call that must wait, if there is one.
    """

    answers: list[Any]
    firsts: list[tuple[int, float]]  # For each key, its calls and their cost before these grants.
    probe: bool  # An outage holds one of the keys, so a call that is granted is a probe.
    paced: bool  # One of the keys has a rate.
    blocker: int | None  # The index of the key that it waits for.
    retry_in: float | None
    held: bool  # An outage or a long Retry-After holds that key.
    spacing: float | None  # The seconds of that key's rate that it needs.
    room: list[float | None] | None  # If it is given its room, the cost that may start there on each key with a rate.


def sync(
    db: Database,
    process: int,
    number: int,
    news: Mapping[str, News],
    requests: Sequence[Request],
    keep: Sequence[int] | None = None,
) -> tuple[int, dict[str, Heard], list[Reply]] | None:
    """`number` must rise with each call. Returns the last number that the database had, and replies to the rest.

    Each key of a request must have news, even if that is empty.
    `keep`, if given, lists all the process's lines. Returns None if the database does not know the process.
    """
    names = {key.partition("/")[0] for key in news}
    told = {key: {name: v for name, v in vars(each).items() if v} for key, each in news.items()}
    [(reply,)] = db.write(
        "SELECT fanout.sync_limits(%(names)s, %(process)s, %(number)s, %(news)s, %(lines)s, %(keep)s)",
        {
            "names": arrays.texts(list(names)),
            "process": process,
            "number": number,
            "news": json.dumps(told),
            "lines": json.dumps([request._asdict() for request in requests]),
            "keep": None if keep is None else arrays.plain(keep),
        },
        deadline=10,
    )
    if reply is None:
        return None
    heard = {key: Heard(before, unread and Unread(*unread)) for key, (before, unread) in (reply[1] or {}).items()}
    return reply[0], heard, [Reply(*each) for each in reply[2]]
