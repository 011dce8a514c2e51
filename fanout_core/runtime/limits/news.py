"""How calls have ended, gathered until the limit client's next statement."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, NamedTuple

from fanout_core.runtime.limits.permit import Permit
from fanout_core.store.permits import News


class Failure(NamedTuple):
    """A "hold" only closes the limit for `retry_after` seconds. `patience` is by limit."""

    kind: Literal["hold", "throttled", "outage"]
    retry_after: float | None
    error: str = ""
    backoff: float = 0
    patience: Mapping[str, float] = {}


class PendingNews:
    def __init__(self) -> None:
        self._news: defaultdict[str, News] = defaultdict(News)

    def __bool__(self) -> bool:
        return bool(self._news)

    def holds_any(self, keys: Iterable[str]) -> bool:
        return any(news.hold or news.refused for news in map(self._news.get, keys) if news)

    def answered(self, permit: Permit) -> None:
        for key, number in permit.grants.items():
            news = self._news[key]
            news.answered = max(news.answered or 0, number)
            news.answers = (news.answers or 0) + 1

    def unused(self, grants: Mapping[str, int]) -> None:
        for key, number in grants.items():
            self._news[key].unused.append(number)

    def failed(self, permit: Permit, failure: Failure) -> None:
        for key, number in permit.grants.items():
            news, limit = self._news[key], key.partition("/")[0]
            if failure.kind != "outage" and failure.retry_after is not None:
                news.hold = max(news.hold or 0, failure.retry_after)
            if failure.kind == "throttled":
                news.refused = max(news.refused or 0, number)
                news.refusals = (news.refusals or 0) + 1
                news.refused_cost = (news.refused_cost or 0) + permit.costs[limit]
            elif failure.kind == "outage" and failure.patience[limit]:
                news.failed.append((number, permit.claim.message_id))
                news.probe_failed = news.probe_failed or permit.probe
                news.first_attempt = permit.claim.attempt == 1
                news.error, news.retry_after = failure.error, failure.retry_after
                news.backoff, news.patience = failure.backoff, failure.patience[limit]

    def owe(self, key: str, cost: float) -> None:
        self._news[key].owed = (self._news[key].owed or 0) + cost

    @contextmanager
    def sending(self) -> Iterator[dict[str, News]]:
        """The news is kept if the block fails, but for credit, which must not be given twice."""
        try:
            yield self._news
        except BaseException:
            for news in self._news.values():
                news.owed = max(news.owed or 0, 0)
            raise
        self._news = defaultdict(News)
