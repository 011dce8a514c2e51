"""The answers that one run has had, and which of them to discard if its handler then fails."""

import asyncio
import json
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, islice, takewhile

from pydantic import ValidationError

from fanout_core.model import grading
from fanout_core.model.errors import Interrupted, Parked, RetryLater
from fanout_core.providers import batches
from fanout_core.runtime.run.run import Run
from fanout_core.runtime.run.scope import Call
from fanout_core.runtime.run.steps import stored_name
from fanout_core.store.run import calls
from fanout_core.store.run.steps import MARK

MAX_FREE_RETRIES = 100
# The name of a step for each retry that was free, with its number and the most answers that a run had replayed by then.
_FREE = f"{MARK}free retry "
_FIRST_SLEEP = stored_name("x", ["ctx.sleep", 1])[1:]  # How the name of its step ends.
_KEPT_BYTES = 256 * 1024


def _runner() -> object:
    return asyncio.current_task() if asyncio._get_running_loop() else threading.current_thread()


@dataclass
class Given:
    """An answer that the handler has had. `steps` are those that it was asked in."""

    name: str
    body: bytes
    replayed: bool
    look_up: str | None  # The digest of its request, if that only looks at something.
    pending: bool  # It is a poll, and says that the work is still under way.
    steps: list[Call]
    runner: object = field(default_factory=_runner)


class RunAnswers:
    """Any thread may use it."""

    holders: Future[list[int]] | None = None  # The other items that may hold answers of its batch.
    _has_slept: bool | None = None

    def __init__(self) -> None:
        self.numbers = count()
        self._lock = threading.Lock()
        self._given: list[Given] = []
        self._by_request: defaultdict[str, list[str]] = defaultdict(list)  # The names of a batch's answers.
        self._notes: dict[str, str] = {}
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

    def has_slept(self, run: Run) -> bool:
        if self._has_slept is None:
            self._has_slept = any(name.endswith(_FIRST_SLEEP) for name in _earlier(run))
        return self._has_slept

    def remember(self, run: Run, name: str, value: object = None) -> bool:
        """Store a fact for the item's later runs too. Returns whether it is new."""
        with self._lock:
            if self.recall(run, name):
                return False
            self._notes[name] = text = json.dumps(value)
        run.session.steps.save(run.claim, MARK + name, text, None)
        return True

    def recall(self, run: Run, name: str) -> str | None:
        """The JSON of such a fact."""
        return (_earlier(run)[MARK + name] or "null") if MARK + name in _earlier(run) else self._notes.get(name)

    def note(self, run: Run, request: str, given: Given) -> None:
        given.body = given.body if len(given.body) <= _KEPT_BYTES else b""
        with self._lock:
            self._given.append(given)
            is_second = len(self._given) == 2
            if not run.claim.followers:
                return
            equal = [] if given.pending else self._by_request[request]
            equal.append(given.name)
            tied = equal[-2:] if len(equal) > 1 else []
        if is_second or tied:  # In case it dies. A batch's only call is of no use to a part of it.
            batches.note_holder(run, tied)

    def judge(self, run: Run, error: BaseException | None) -> None:
        with self._lock:
            given, self._given = self._given, []
            tied = [name for equal in self._by_request.values() if len(equal) > 1 for name in equal]
        errors = [error] if error else [each.error for each in run.claim.batch if each.error]
        if not (given and errors):
            return
        if run.claim.followers:
            run.wait_for_storing(batches.note_holder(run, tied))
        if isinstance(error, Interrupted | Parked) and not run.scope.timeout.expired:
            return
        bad = [poll for each in errors for poll in _polls(given, each)]
        if faults := [each for each in errors if not isinstance(each, RetryLater)]:
            bad += _blamed(run, given, faults)
        _discard(run, bad)


def _blamed(run: Run, given: list[Given], errors: list[BaseException]) -> list[Given]:
    """The answers that may have caused the errors. It also notes whether the run has got further than any before it."""
    doubtful = [
        error
        for error in errors
        if error is not run.fatal
        and grading.may_be_bad_value(error)
        and grading.grade(error, run.job.permanent).kind == "other"
    ]
    known = [each for error in doubtful for each in _shown_to_be_bad(given, error)]
    free = [int(name.rpartition(" ")[2]) for name in _earlier(run) if name.startswith(_FREE)]
    replayed, before = sum(each.replayed for each in given), max(free, default=0)
    # A loop of calls that never ends gets further each time, so a timeout is never free, and nor are too many retries.
    further = replayed > before and not (run.scope.timeout.expired or isinstance(errors[0], TimeoutError))
    # Finding one more bad answer among those that it has is progress too.
    further |= any(each.replayed and not times_discarded(run, each.name) for each in known)
    if further and len(free) < MAX_FREE_RETRIES:
        run.notes.progressed = True
        name = f"{_FREE}{len(free) + 1} {max(replayed, before)}"
        run.wait_for_storing(run.session.steps.save(run.claim, name, "null", None))
    # It may have given up waiting, and then what began the work is not to blame.
    if waited := _unfinished(given):
        given = list(takewhile(lambda each: each is not waited[-1], reversed(given)))[::-1]
    # Any other item of a batch will ask afresh, and the last answer is likely not its own.
    is_own = any(error is run.claim.error or run.claim.settlement is None for error in doubtful)
    return known or (_suspects(run, given) if given and is_own else [])


def _polls(given: list[Given], error: BaseException) -> list[Given]:
    """The look-ups with which it was waiting for something to change. A replay of them would show the same for ever.

    If none says so in words that Fanout knows, they are those that it ended with.
    """
    last = [each for each in takewhile(lambda each: each.look_up, reversed(given)) if not each.pending]
    times = Counter(each.look_up for each in last)
    return _unfinished(given) or [each for each in last if times[each.look_up] > 1 or isinstance(error, RetryLater)]


def _unfinished(given: list[Given]) -> list[Given]:
    """The polls of work that was still under way at the last look."""
    latest = {each.look_up: each for each in given}
    return [each for each in given if each.pending and latest[each.look_up].pending]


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
