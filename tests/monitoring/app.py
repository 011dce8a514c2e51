"""The test app, with a job that takes the limit `api`."""

from tests.support.app import app, declare

__all__ = ["app"]


def limited(item, ctx):
    with ctx.limit("api"):
        return None


declare("limited", "capped", limited)
