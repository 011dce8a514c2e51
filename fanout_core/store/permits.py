"""Taking and releasing limits. A limit's key is its name or, for one group's bounds, "name/group"."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fanout_core.store import arrays
from fanout_core.store.database import Database


@dataclass
class News:
    """How a key's calls have ended. A call is known by the number of its grant. Times are seconds."""

    hold: float | None = None  # Nothing is granted for this long.
    owed: float | None = None  # Real costs less their estimates.
    answered: int | None = None  # The latest call that the provider answered,
    answers: int | None = None  # and how many it did.
    refused: int | None = None  # The latest call that got a 429,
    refusals: int | None = None  # how many did,
    refused_cost: float | None = None  # and their cost.
    failed: list[tuple[int, str]] = field(default_factory=list)  # Calls that met an outage, with their message ids.
    unused: list[int] = field(default_factory=list)  # Calls that were cancelled, or never made.
    probe_failed: bool | None = None
    error: str | None = None  # These five belong to the latest failure.
    first_attempt: bool | None = None
    retry_after: float | None = None
    backoff: float | None = None
    patience: float | None = None


class Request(NamedTuple):
    """A line's counts, and the calls at its head, whose `costs` follow one another with one for each key.

    The first `retaken` keys give their rate and no permit. A cost is refused if it is above both its key's `most` and
    the rate in force. `tasks` counts the waiting items. With `insist`, the line keeps its turn at the keys before the
    one that blocks it.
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


class Reply(NamedTuple):
    """`answers` has an entry for each call before the first that must wait.

    It is the seconds until the call may start, None if its claim no longer stands, or the index and the rate of a key
    that its cost can never fit. The last four fields describe the first call that must wait, if there is one.
    """

    answers: list[Any]
    first_grants: list[int]  # For each key, the number of the first grant. The others follow it.
    probe: bool  # An outage holds one of the keys, so a call that is granted is a probe.
    paced: bool  # One of the keys has a rate.
    blocker: int | None  # The index of the key that it waits for.
    retry_in: float | None
    held: bool  # An outage or a long Retry-After holds that key.
    spacing: float | None  # The seconds of that key's rate that it needs.


def sync(
    db: Database,
    process: int,
    number: int,
    news: Mapping[str, News],
    requests: Sequence[Request],
    keep: Sequence[int] | None = None,
) -> tuple[int, list[Reply]] | None:
    """`number` must rise with each call. Returns the last number that the database had, and a reply for each request.

    `keep`, if given, lists all the process's lines. Returns None if the database does not know the process.
    """
    names = {key.partition("/")[0] for keys in (news, *(request.keys for request in requests)) for key in keys}
    told = {key: {name: v for name, v in vars(each).items() if v is not None and v != []} for key, each in news.items()}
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
    return None if reply is None else (reply[0], [Reply(*each) for each in reply[1]])
