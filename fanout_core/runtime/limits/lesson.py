"""What a process learns from a key's reports. Any process may read them, and the first lesson to be stored counts."""

import math
from typing import Any, NamedTuple

from fanout_core.runtime.limits import outage, pace
from fanout_core.runtime.limits.outage import Outage, Row
from fanout_core.runtime.limits.pace import Pace, Refusals
from fanout_core.runtime.limits.report import End, Mark, Report
from fanout_core.store.run.permits import Unread


class Lesson(NamedTuple):
    """The default is that of a calm key."""

    pace: Pace = Pace()
    outage: Outage = Outage()
    to_store: dict[str, Any] | None = None
    urgent: bool = False  # It changes what may start.


def learn(unread: Unread) -> Lesson:
    before = found, trouble = _recall(unread)
    has_ends = False
    for mark, answered, has_answers, told in unread.reports:
        now = Mark(*mark)
        ends = [End(kind, Mark(*start), *rest) for kind, start, *rest in told]
        ends = [end for end in ends if unread.reopened_after < end.start.calls <= now.calls]
        report = Report(now, answered, has_answers, ends)
        found, trouble = pace.follow(found, report, unread.declared or math.inf), outage.follow(trouble, report)
        has_ends |= bool(told)

    down = trouble.since is not None
    to_store = {
        "version": unread.version,
        "read": len(unread.reports),
        "memory": None if (found, trouble) == (Pace(), Outage()) else _memory(found, trouble),
        "rate": found.rate,
        "wakes": down != (unread.since is not None) or (found.rate is None) != (unread.rate is None),
        **{name: getattr(trouble, name) for name in ("since", "patient_until", "probe_at", "gap") if down},
    }
    urgent = found.rate != before[0].rate or trouble.since != before[1].since or (down and has_ends)
    return Lesson(found, trouble, to_store, urgent)


def _memory(found: Pace, trouble: Outage) -> dict[str, Any]:
    """All but what has a column of its own."""
    return {
        "pace": {name: value for name, value in found._asdict().items() if name != "rate"},
        "outage": {"after": trouble.after, "failing": trouble.failing, "rows": trouble.rows},
    }


def _recall(unread: Unread) -> tuple[Pace, Outage]:
    memory = unread.memory or {}
    found, trouble = Pace(unread.rate, **memory.get("pace", {})), Outage(**memory.get("outage", {}))
    calls, cost, first, last = found.refusals
    found = found._replace(
        step=Mark(*found.step), guessed=Mark(*found.guessed), refusals=Refusals(calls, cost, Mark(*first), Mark(*last))
    )
    trouble = trouble._replace(rows=tuple(Row(*row) for row in trouble.rows))
    if unread.since is None:
        return found, trouble
    return found, trouble._replace(
        since=unread.since, patient_until=unread.patient_until, probe_at=unread.probe_at, gap=unread.gap
    )
