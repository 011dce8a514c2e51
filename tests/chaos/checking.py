"""The list of checks. Each yields a line for each violation."""

from importlib import import_module

CHECKS = {}


def check(claim, needs_every_commit=False):
    def register(function):
        CHECKS[claim] = function
        function.needs_every_commit = needs_every_commit
        return function

    return register


def violations(evidence):
    """The violations of each check, by what it claims."""
    for module in ("checks", "paying"):
        import_module(f"tests.chaos.{module}")
    return {
        claim: list(function(evidence))
        for claim, function in CHECKS.items()
        if not (function.needs_every_commit and evidence.options.failovers)
    }
