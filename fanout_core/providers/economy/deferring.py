"""A run's side of economy: its calls become requests, which it leaves behind as it parks."""

import asyncio
import json
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from fanout_core.model.calls import Answer
from fanout_core.model.encoding import dumps, storable
from fanout_core.model.errors import Misuse, Parked, PauseTask
from fanout_core.model.parsing import MAX_SECONDS
from fanout_core.providers import budget, protocols
from fanout_core.providers.economy.kinds import PROTOCOLS, Kind
from fanout_core.providers.economy.protocol import custom_id
from fanout_core.providers.provider import Provider
from fanout_core.providers.request import Request
from fanout_core.providers.waits import Awaiting, pause
from fanout_core.runtime.run.run import Run
from fanout_core.store.run import calls, orders
from fanout_core.store.run.claims import MANAGER, ON_ITEM, ON_PAUSE
from fanout_core.store.run.steps import MARK

_REFUSED = f"{MARK}refused"
# The name of a step, with a round's number, how many rounds in a row were in vain, and one of the calls that it left.
_ROUND = f"{MARK}round "
_MOST_IN_VAIN = 2
PUT_RIGHT = "put that right, or resume it without economy to pay the full price"
# By position, the runs that cannot wait for a batch, and what to do about a call in one.
_CANNOT_WAIT: dict[int | None, tuple[str, str]] = {
    MANAGER: (
        "a listing",
        "resume it without economy to pay the full price, or submit it with a `sample` and give it economy after that",
    ),
    ON_ITEM: (
        "on_item",
        "move the call to the handler, or resume the task without economy to pay the full price; "
        "once it has closed, retry it for the outcomes that on_item has missed",
    ),
    ON_PAUSE: ("on_pause", "make that call with a client that is not a provider's, at the full price"),
}
_MOMENT, _MOMENT_ALONE = 0.1, 0.002  # Seconds that a call waits for others to join it.


class Round:
    """The calls that one run could not answer. Any thread may use it."""

    def __init__(self) -> None:
        self._left: dict[str, orders.Left] = {}
        self._asked: set[str] = set()
        self._refused: set[str] = set()
        self._busy: set[object] = set()  # Calls that are on their way to an answer or to `defer`.
        self._moved_at = 0.0
        self._moment = _MOMENT_ALONE

    @staticmethod
    def of(run: Run) -> "Round":
        with run.scope.timeout.lock:
            if not isinstance(run.round, Round):
                run.round = Round()
            return run.round

    @contextmanager
    def calling(self, run: Run, name: str) -> Iterator[None]:
        if not run.scope.timeout.is_handlers_own():
            self._moment = _MOMENT
        self._asked.add(name)
        self._busy.add(name)
        try:
            yield
        except Parked:
            if task := asyncio._get_running_loop() and asyncio.current_task():
                # The handler may never get to await it, and asyncio would log that as an error.
                task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            raise
        finally:
            self._moved_at = time.monotonic()
            self._busy.discard(name)

    async def refusal(self, run: Run, name: str, waits: Awaiting) -> Answer | None:
        """The error that a batch brought for this call. It stands until a run fails."""
        found = run.scope.timeout.stand_still(run.session.steps.load(run.claim, name + _REFUSED, None))
        if (text := (await waits.result(found)).value) is None:
            return None
        self._refused.add(name + _REFUSED)
        return Answer.load(text)

    async def defer(self, run: Run, left: orders.Left, waits: Awaiting) -> NoReturn:
        """Unwind the handler, once the calls beside this one have joined the round.

        After that, a call may be built on a missing answer, unless it was only waiting for a thread of a pool.
        """
        for call in run.scope.enclosing():
            call.lacks_answer = True
        in_pool = not (asyncio._get_running_loop() or run.scope.timeout.is_handlers_own())
        if not run.notes.lacks_answer or in_pool:
            self._left[left.name] = left
        self._busy.discard(left.name)
        self._moved_at = time.monotonic()
        while not run.notes.lacks_answer and (self._busy or time.monotonic() < self._moved_at + self._moment):
            await pause(run, waits, self._moment / 4)
        if not run.notes.lacks_answer:
            self._check_progress(run, left.name)
        run.notes.lacks_answer = True
        run.notes.parked = run.notes.parked or ("economy", MAX_SECONDS)
        raise Parked

    def end(self, run: Run, error: BaseException) -> None:
        steps = run.session.steps
        if isinstance(error, Parked) and self._left:
            run.wait_for_storing(steps.then(run.claim, orders.leave, run.task.root, list(self._left.values())))
        for name in self._refused if isinstance(error, Exception | BaseExceptionGroup) else ():
            run.wait_for_storing(steps.then(run.claim, calls.discard, name, f"{name} {uuid.uuid4()}"))

    def _check_progress(self, run: Run, name: str) -> None:
        """A request that differs on every run would be paid for in every round, for ever."""
        earlier = run.claim.earlier_steps or {}
        rounds = [each.removeprefix(_ROUND).split(" ", 2) for each in earlier if each.startswith(_ROUND)]
        number, in_vain, last = max(((int(n), int(v), each) for n, v, each in rounds), default=(0, 0, ""))
        in_vain = 0 if last in self._asked else in_vain + (last in earlier)
        gives_up = in_vain == _MOST_IN_VAIN
        note = f"{_ROUND}{number + 1} " + ("0 " if gives_up else f"{in_vain} {name}")
        run.wait_for_storing(run.session.steps.save(run.claim, note, "null", None))
        if gives_up:
            raise Misuse(
                "its request differs on every run, so no answer from a batch ever fits it; "
                "keep what varies, such as the time or a random choice, in a step"
            )


def could_wait(run: Run, request: Request) -> bool:
    """Whether economy would halve the price of such a call."""
    return request.asks_a_model and protocols.endpoint(request.path) in PROTOCOLS and not run.job.batch


def request_for(
    run: Run, provider: Provider, request: Request, name: str, refreshed_by: list[str], shared: bool
) -> orders.Left:
    """Raises PauseTask if the call cannot go in a batch. With `shared`, other items may have the same answer."""
    endpoint, model = protocols.endpoint(request.path), storable(provider.model or request.model or "", 200)
    if place := _CANNOT_WAIT.get(run.claim.position):
        _refuse(f"a call in {place[0]} cannot wait for its answer", place[1])
    if run.job.batch and run.claim.counts_in_cap:
        _refuse(
            "a call in a job with `batch` cannot wait for its answer",
            "declare the job without `batch`, since economy gathers its calls anyway, "
            "or resume it without economy to pay the full price",
        )
    if not (provider.url and provider.api_key):
        _refuse(f"the provider {provider.name!r} needs a `url` and an `api_key` to order batches with")
    if endpoint is None or (protocol := PROTOCOLS.get(endpoint)) is None:
        _refuse(f"Fanout knows no batch API for {request.path:.200} at the provider {provider.name!r}")
    fields = {key: value for key, value in request.fields.items() if key not in ("stream", "stream_options")}
    body = dumps(fields | {"model": model})
    size, weight = len(protocol.line(endpoint, custom_id("", 0), body).encode()), protocol.weight(endpoint, fields)
    if objection := protocol.objection(fields) or ("its own key" if request.repeats_key else None):
        _refuse(f"a request that holds {objection} cannot wait for a batch")
    if size > protocol.most_bytes or weight > protocol.most_weight:
        _refuse(f"a request of {size:,} bytes is more than a batch may hold")

    estimate = provider.estimates.get(run.job.name, model)
    tokens = estimate.of(request.size, protocols.most_output(fields))
    if endpoint == "/embeddings":
        tokens = tokens._replace(output=0)
    usd = budget.expected_usd(run, provider, protocols.site(provider.url, endpoint), model, tokens, batch=True)
    shown = request.for_record(request.http) if provider.record else None
    about = {
        "bytes": size,
        "weight": weight,
        "usd": None if usd is None else f"{usd:f}",
        "tokens": tokens.total,
        "guessed": not estimate.calls,
        "shared_as": f"{run.job.name} {name}" if shared and provider.cache else None,
        "cache": provider.cache,
        "refreshed_by": refreshed_by,
        "job": run.job.name,
        "size": request.size,
        "shown": None if shown is None else len(shown),
        "stream": bool(request.fields.get("stream")),
    }
    headers = {key: request.http.headers[key] for key in protocol.headers if key in request.http.headers}
    kind = Kind(provider.name, endpoint, model, headers)
    return orders.Left(name, kind.dump(), json.dumps(about), body, None if shown == body else shown)


def _refuse(why: str, advice: str = PUT_RIGHT) -> NoReturn:
    raise PauseTask(f"it has economy, but {why}; {advice}")
