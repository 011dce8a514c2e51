"""Reading how a limit or a queue stands."""

from fanout_core.store.operation import overview
from tests.support.waiting import wait_until


def limit(app, name="api"):
    """A worker that has just started may not have declared it yet."""
    return wait_until(lambda: next((each for each in overview.limits(app.backend.db) if each.name == name), None))


def queue(app, name="default"):
    return next(each for each in overview.queues(app.backend.db) if each.name == name)


def wait_for_line(app, running, waiting, name="api"):
    def reached():
        return any((s.name, s.running, s.waiting) == (name, running, waiting) for s in overview.limits(app.backend.db))

    wait_until(reached, message=lambda: overview.limits(app.backend.db))


def heaviest_window(calls, seconds):
    """The most cost that (time, cost) pairs put in any window of that length."""
    return max(sum(cost for at, cost in calls if start <= at < start + seconds) for start, _ in calls)


def outcome(status):
    return status.state, status.succeeded, status.failed, status.cancelled
