"""What a process has to tell its limits, and what it last learned of each, between the limit client's statements."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from fanout_core.runtime.limits import pace
from fanout_core.runtime.limits.lesson import Lesson, learn
from fanout_core.runtime.limits.permit import Permit
from fanout_core.runtime.limits.report import End, Mark
from fanout_core.store.run.permits import Heard, News

_CALM = Lesson()


class PendingNews:
    urgent = False  # It is worth a statement of its own.

    def __init__(self) -> None:
        self._news: defaultdict[str, News] = defaultdict(News)
        self._lessons: dict[str, Lesson] = {}
        self._lines: Counter[str] = Counter()  # How many have each key.
        self._clock = time.time() - time.monotonic()  # How far the database's clock is ahead of the monotonic one.
        # Calls that started in a room get their marks from the next statement, and only then can their ends be told.
        self._unmarked: list[Permit] = []
        self._ended_unmarked: list[Permit] = []

    def lesson(self, key: str) -> Lesson:
        return self._lessons.get(key, _CALM)

    def watch(self, keys: Iterable[str]) -> None:
        self._lines.update(keys)

    def forget(self, keys: Iterable[str]) -> None:
        """A key's lesson goes with the last line that watches it."""
        for key in keys:
            self._lines[key] -= 1
            if self._lines[key] <= 0:
                del self._lines[key]
                if key not in self._news:
                    self._lessons.pop(key, None)

    def holds_any(self, keys: Iterable[str]) -> bool:
        return any(news.hold for news in map(self._news.get, keys) if news)

    def hold(self, keys: Iterable[str], seconds: float) -> None:
        for key in keys if seconds else ():
            self._news[key].hold = max(self._news[key].hold, seconds)
            self.urgent = True

    def owe(self, key: str, cost: float, urgent: bool) -> None:
        self._news[key].owed += cost
        self.urgent |= urgent

    def started(self, permit: Permit) -> None:
        self._unmarked.append(permit)
        for key, cost in zip(permit.keys, permit.costs.values(), strict=True):
            news = self._news[key]
            news.started += 1
            news.owed += cost

    def failed(self, permit: Permit, end: End, error: str, patience: Mapping[str, float]) -> None:
        end = end._replace(start=Mark(at=time.monotonic() + self._clock), asked_at=permit.asked_at + self._clock)
        for key, (name, cost) in zip(permit.keys, permit.costs.items(), strict=True):
            self.hold([key], pace.hold_for(self.lesson(key).pace, end))
            if end.kind == "refused" or patience[name]:
                permit.ends[key] = end._replace(cost=cost, patience=patience[name])
            if error and patience[name]:
                self._news[key].error, self._news[key].item = error, end.item
        self.urgent = True
        self.ended(permit)

    def ended(self, permit: Permit) -> None:
        """Only the first end of a call counts."""
        if not permit.marks:
            return self._ended_unmarked.append(permit)
        if permit.told:
            return
        permit.told = True
        for key, mark in permit.marks.items():
            if permit.answered and not permit.ends:
                self._news[key].answered = max(self._news[key].answered, mark.calls)
            else:
                self._news[key].ends.append(permit.ends.get(key, End("silent"))._replace(start=mark))
                self.urgent |= bool(permit.ends)

    def unused(self, permit: Permit, marks: Mapping[str, Mark]) -> None:
        for (key, mark), cost in zip(marks.items(), permit.costs.values(), strict=False):
            self._news[key].ends.append(End("unused", mark, cost=cost))

    @contextmanager
    def sending(self, keys: Iterable[str]) -> Iterator[dict[str, News]]:
        """The news, with some for each of `keys`. It is kept if the block fails, but for credit: that is given once."""
        for key in {*keys, *self._news}:
            self._news[key].lesson = self.lesson(key).to_store
        try:
            yield self._news
        except BaseException:
            for news in self._news.values():
                news.owed = max(news.owed, 0)
            raise
        self._news, self.urgent = defaultdict(News), False

    def hear(self, heard: Mapping[str, Heard]) -> set[str]:
        """Take in a statement's reply. Returns the keys whose lessons should be stored at once."""
        marks = {key: Mark(*each.before) for key, each in heard.items()}
        for key, (_, unread) in heard.items():
            self._clock = marks[key].at - time.monotonic()
            self._lessons.pop(key, None)
            if unread:
                self._lessons[key] = learn(unread)
        unmarked, ended, self._unmarked, self._ended_unmarked = self._unmarked, self._ended_unmarked, [], []
        for permit in unmarked:
            permit.marks = advance(marks, permit)
        for permit in ended:
            self.ended(permit)
        urgent = {key for key in heard if self.lesson(key).urgent}
        for key in urgent:
            self._news[key].lesson, self.urgent = self._lessons[key].to_store, True
        return urgent


def advance(marks: dict[str, Mark], permit: Permit, delay: float = 0) -> dict[str, Mark]:
    """Count the permit's call in the marks of its keys, and return those of its start."""
    own = {}
    for key, cost in zip(permit.keys, permit.costs.values(), strict=True):
        calls, total, at = marks[key]
        marks[key], own[key] = Mark(calls + 1, total + cost, at), Mark(calls + 1, total, at + delay)
    return own
