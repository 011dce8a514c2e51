"""Reading what is kept for debugging: failed runs, and an item's steps."""

from collections import Counter
from datetime import UTC
from typing import Any

from fanout_core.model.values import FailedRun, Role
from fanout_core.store.connection.database import Executor
from fanout_core.store.run.claims import MANAGER, ON_FINISH, ON_PAUSE

_ROLES: dict[int, Role] = {MANAGER: "listing", ON_FINISH: "on_finish", ON_PAUSE: "on_pause"}


def failed_runs(db: Executor, task_id: int, *positions: int) -> list[FailedRun]:
    """Oldest first."""
    rows = db.rows(
        """SELECT at, position, worker, attempt, error, traceback FROM fanout.failed_run
           WHERE task_id = %(task)s AND position = ANY (%(positions)s) ORDER BY at, number""",
        {"task": task_id, "positions": list(positions)},
    )
    return [FailedRun(at.astimezone(UTC), _ROLES.get(position, "item"), *rest) for at, position, *rest in rows]


def steps(db: Executor, task_id: int, position: int) -> dict[str, Any]:
    """By name. Steps that differ only in their key are told apart as "ask", "ask (2)" and so on."""
    rows = db.rows(
        """SELECT split_part(name, chr(31), 1), value FROM fanout.step
           WHERE task_id = %(task)s AND position = %(position)s AND call IS NULL AND strpos(name, chr(30)) = 0
           ORDER BY name""",
        {"task": task_id, "position": position},
    )
    uses: Counter[str] = Counter()
    found = {}
    for name, value in rows:
        uses[name] += 1
        found[name if uses[name] == 1 else f"{name} ({uses[name]})"] = value
    return found
