"""Items that are named by their data, and a task's counts."""

from fanout_core import Item


def named(keys):
    return [Item(key, key) for key in keys]


def counts(status):
    return status.state, status.total, status.succeeded, status.failed, status.cancelled
