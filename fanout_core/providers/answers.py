"""The answers that one run has had, and which of them to discard if its handler then fails."""

import asyncio
import json
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, islice, takewhile

from pydantic import ValidationError

from fanout_core.model import grading
from fanout_core.model.errors import Interrupted, Parked, RetryLater
from fanout_core.runtime.run.run import Run
from fanout_core.runtime.run.scope import Call
from fanout_core.store.run import calls
from fanout_core.store.run.steps import MARK

_REPLAYED = f"{MARK}replayed "  # With a number: the name of a step that says that a run has replayed so many answers.
_KEPT_BYTES = 256 * 1024


def _runner() -> object:
    return asyncio.current_task() if asyncio._get_running_loop() else threading.current_thread()


@dataclass
class Given:
    """An answer that the handler has had. `steps` are those that it was asked in."""

    name: str
    body: bytes
    replayed: bool
    look_up: str | None  # The digest of its request, if that is a GET.
    steps: list[Call]
    runner: object = field(default_factory=_runner)


class RunAnswers:
    """Any thread may use it."""

    def __init__(self) -> None:
        self.numbers = count()
        self._lock = threading.Lock()
        self._given: list[Given] = []
        self._asked: Counter[str] = Counter()
        self._unanswered: defaultdict[str, list[int]] = defaultdict(list)

    @staticmethod
    def of(run: Run) -> "RunAnswers":
        with run.scope.timeout.lock:
            if not isinstance(run.answers, RunAnswers):
                run.answers = RunAnswers()
            return run.answers

    def take_number(self, request: str) -> int:
        """The same request twice may be two samples, so each has a number."""
        with self._lock:
            if self._unanswered.get(request):
                return self._unanswered[request].pop()
            self._asked[request] += 1
            return self._asked[request]

    def give_number_back(self, request: str, number: int) -> None:
        with self._lock:
            self._unanswered[request].append(number)

    def note(self, given: Given) -> None:
        given.body = given.body if len(given.body) <= _KEPT_BYTES else b""
        self._given.append(given)

    def judge(self, run: Run, error: BaseException) -> None:
        given, self._given = self._given, []
        if not given or (isinstance(error, Interrupted | Parked) and not run.scope.timeout.expired):
            return
        bad = _polls(given, error)
        if not isinstance(error, RetryLater):
            bad += _blamed(run, given, error)
        _discard(run, bad)


def _blamed(run: Run, given: list[Given], error: BaseException) -> list[Given]:
    """The answers that may have caused the error. It also notes whether the run has got further than any before it."""
    replayed = sum(each.replayed for each in given)
    before = (int(name.removeprefix(_REPLAYED)) for name in _earlier(run) if name.startswith(_REPLAYED))
    # A loop of calls that never ends gets further each time, and only a timeout stops it.
    if replayed > max(before, default=0) and not (run.scope.timeout.expired or isinstance(error, TimeoutError)):
        run.notes.progressed = True
        run.wait_for_storing(run.session.steps.save(run.claim, f"{_REPLAYED}{replayed}", "null", None))
    is_handlers = error is not run.fatal and grading.may_be_bad_value(error)
    if not (is_handlers and grading.grade(error, run.job.permanent).kind == "other"):
        return []
    known = _shown_to_be_bad(given, error)
    # Finding one more bad answer among those that it has is progress too, and cannot go on for ever.
    run.notes.progressed |= any(each.replayed and not times_discarded(run, each.name) for each in known)
    return known or _suspects(run, given)


def _polls(given: list[Given], error: BaseException) -> list[Given]:
    """The GETs with which it was waiting for something to change. A replay of them would show the same for ever."""
    last = list(takewhile(lambda each: each.look_up, reversed(given)))
    times = Counter(each.look_up for each in last)
    return [each for each in last if times[each.look_up] > 1] + (last[:1] if isinstance(error, RetryLater) else [])


def times_discarded(run: Run, name: str) -> int:
    return next(times for times in count() if _discarded(name, times + 1) not in _earlier(run))


def _discarded(name: str, times: int) -> str:
    return f"{name}{MARK}discarded {times}"


def _earlier(run: Run) -> Mapping[str, str | None]:
    return run.claim.earlier_steps or {}


def _discard(run: Run, bad: list[Given]) -> None:
    for each in {each.name: each for each in bad}.values():
        if not any(step.storing for step in each.steps):  # That step would be replayed in its place.
            new_name = _discarded(each.name, times_discarded(run, each.name) + 1)
            run.wait_for_storing(run.session.steps.then(run.claim, calls.discard, each.name, new_name))


def _shown_to_be_bad(given: list[Given], error: BaseException) -> list[Given]:
    """The answers that the error quotes as not being JSON or, failing that, the last of each task that it ended."""
    errors = list(islice(_within(error), 100))
    quotes = {
        json.dumps(text, ensure_ascii=escaped).encode(errors="replace")
        for each in errors
        for text in _quoted(each)
        for escaped in (True, False)
    }
    if quoted := [each for each in given if any(quote in each.body for quote in quotes)]:
        return quoted
    last = {each.runner: each for each in given}
    return [each for runner, each in last.items() if len(last) > 1 and _ended_by(runner) in errors]


def _suspects(run: Run, given: list[Given]) -> list[Given]:
    """The last answer. If a new one has not helped, also those that came side by side with it, and at last them all."""
    side_by_side: dict[object, Given] = {}
    for each in reversed(given):
        if side_by_side.setdefault(each.runner, each) is not each:
            break
    # Which of those comes last is chance, so a new answer to any of them counts.
    tries = max(times_discarded(run, each.name) for each in side_by_side.values())
    retries_left = run.policy.retries - run.claim.attempt + 1
    if not tries or (retries_left <= 0 and not run.notes.progressed):
        return given[-1:]
    if tries % 4 == 3 or retries_left + run.notes.progressed <= 1:
        return given
    return list(side_by_side.values())


def _within(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            yield from _within(member)
        error = error.__cause__


def _quoted(error: BaseException) -> list[str]:
    texts = [error.doc] if isinstance(error, json.JSONDecodeError) else []
    if isinstance(error, ValidationError):
        texts = [fault["input"] for fault in error.errors() if fault["type"] == "json_invalid"]
    return [text for text in texts if isinstance(text, str) and text]


def _ended_by(runner: object) -> BaseException | None:
    with suppress(asyncio.CancelledError, asyncio.InvalidStateError):
        return runner.exception() if isinstance(runner, asyncio.Task) else None
    return None
