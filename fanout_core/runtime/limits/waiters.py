"""What the limits' client tells the dispatcher, so that it claims no work that would only wait."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from fanout_core.runtime.claim import Claim
from fanout_core.runtime.limits.line import Line


class Waiters(NamedTuple):
    """The claims that wait for a limit, as far as they matter for claiming more."""

    tokens: frozenset[int] = frozenset()
    held: Mapping[tuple[str, str], int] = {}  # By queue and actor, how many wait for a shared limit that is held.
    groups: frozenset[tuple[str, str]] = frozenset()  # By queue, those with enough waiting for a limit of their own.

    @classmethod
    def among(cls, waiting: Iterable[tuple[Claim, Line]]) -> Self:
        """A claim counts once, for the first of its lines that is blocked."""
        tokens: set[int] = set()
        held: Counter[tuple[str, str]] = Counter()
        groups: set[tuple[str, str]] = set()
        for claim, line in waiting:
            if line.blocked and claim.token not in tokens:
                tokens.add(claim.token)
                if not line.waits_for_own_limit:
                    held[claim.queue_name, claim.actor_name] += line.blocked.held
                elif line.is_long:
                    groups.add((claim.queue_name, claim.group))
        return cls(frozenset(tokens), +held, frozenset(groups))
