"""Changing caps and limits, and clearing the cache, while workers run.

An operator's value outranks all others, and survives restarts.
"""

import math
from enum import Enum

from fanout_core.api.app import Fanout
from fanout_core.api.submission.options import find_job
from fanout_core.model.encoding import check_key
from fanout_core.model.errors import InvalidInput, NotFound
from fanout_core.model.parsing import Rate, check_group, check_integer, check_name
from fanout_core.runtime.broker import declaring
from fanout_core.store.operation import configuration
from fanout_core.store.run import steps


class Keep(Enum):
    """The type of KEEP, which leaves a bound as it is."""

    KEEP = "keep"


KEEP = Keep.KEEP


def set_queue(app: Fanout, name: str, concurrency: int | None) -> None:
    """Cap a queue across all pods. 0 holds its items, and None removes the cap. Running items are not interrupted."""
    bound = _bound(concurrency)
    _require(app, "queue", name)
    configuration.override(app.backend.db, "queue", name, bound, None, None)


def set_limit(app: Fanout, name: str, *, concurrency: int | Keep | None = KEEP, rate: str | Keep | None = KEEP) -> None:
    """Change a limit's concurrency, its rate (such as "600/minute"), or both. None removes that bound."""
    if concurrency is KEEP and rate is KEEP:
        raise InvalidInput("give a concurrency, a rate or both")
    bound = None if concurrency is KEEP else _bound(concurrency)
    pace = (None, None) if rate is KEEP else declaring.pace(None if rate is None else Rate.parse(rate))
    _require(app, "limit", name)
    configuration.override(app.backend.db, "limit", name, bound, *pace)


def reset_queue(app: Fanout, name: str) -> None:
    """Go back to the cap in FANOUT_CAPS or the code."""
    _require(app, "queue", name)
    configuration.reset(app.backend.db, "queue", name)


def reset_limit(app: Fanout, name: str) -> None:
    """Go back to the bounds in FANOUT_LIMITS or the code, and reopen the limit."""
    _require(app, "limit", name)
    configuration.reset(app.backend.db, "limit", name)


def reopen_limit(app: Fanout, name: str, group: str | None = None) -> None:
    """End a limit's hold, for every group or for one, and forget the pace that was found. Its bounds stay."""
    _require(app, "limit", name)
    if group is not None and not configuration.has_group(app.backend.db, name, check_group(group)):
        raise NotFound(f"the limit {name!r} has no group {group!r}: it is not per_group, or that group has not used it")
    configuration.reopen(app.backend.db, name, group)


def clear_cache(app: Fanout, job: str | None = None, step: str | None = None) -> int:
    """Forget the cached values of one job, of the steps with one name, or all. Returns how many there were."""
    if job is not None:
        find_job(app.backend.db, app.catalog, check_name(job, "job"))
    if step is not None:
        try:
            check_key(step)
        except InvalidInput:
            raise InvalidInput(f"no step can have the name {step!r:.60}", "step") from None
    return steps.clear_cache(app.backend.db, job, step)


def _bound(concurrency: int | None) -> float:
    return math.inf if concurrency is None else check_integer(concurrency, "concurrency", 0)


def _require(app: Fanout, kind: str, name: str) -> None:
    """Raise NotFound unless the name is stored or this app declares it, in which case store it."""
    stored = configuration.names(app.backend.db, kind)
    if name in stored:
        return
    own = declaring.in_force(app.catalog, app.backend.settings, list(app.broker.queues))
    if (kind, name) not in own:
        known = sorted({*stored, *(each.name for each in own.values() if each.kind == kind)})
        raise NotFound(f"unknown {kind} {name!r:.80}; known {kind}s: {', '.join(known) or 'none'}")
    configuration.seed(app.backend.db, own[kind, name])
