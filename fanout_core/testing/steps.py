"""An item's steps in a test with no database, and the plain dict of them that the test reads and changes."""

import json
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fanout_core.model.calls import Call
from fanout_core.model.encoding import encode_result
from fanout_core.runtime.broker.step_client import Statement, StepClient
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.futures import known
from fanout_core.runtime.run.steps import stored_name
from fanout_core.store.run import calls, steps
from fanout_core.store.run.steps import Found

if TYPE_CHECKING:
    from fanout_core.testing.handler import ItemRun


class LocalSteps(StepClient):
    """Values are stored as in the database. `ItemRun.steps` shows those of `ctx.step`, and not of a sleep or a map."""

    def __init__(self, item: "ItemRun") -> None:
        self._item = item
        self._stored: dict[str, str] = {}
        self._for_cache: set[str] = set()
        self._calls: dict[str, Call] = {}
        self._names: dict[str, str] = {}  # The handler's own name for each of its steps.
        self._shown: dict[str, Any] = {}  # What was last put in `ItemRun.steps`. Any other value there is the test's.

    def expect(self, name: str, key: object) -> None:
        """The handler is about to take this step, so apply what the test has set or removed under its name."""
        stored_as, given = stored_name(name, key), self._item.steps
        self._names[stored_as] = name
        if name in given and (name not in self._shown or given[name] != self._shown[name]):
            self._stored[stored_as] = encode_result(given[name], f"the step {name!r}")
        elif name not in given:
            self._shown.pop(name, None)
            self._stored = {each: value for each, value in self._stored.items() if self._names.get(each) != name}

    def load(self, claim: Claim, name: str, cache: float | None) -> Future[Found]:
        if name in self._stored:
            return known(Found(self._stored[name]))
        return known(Found(self._item.cache.get((self._item.job.name, name)) if cache else None, cached=True))

    def save(
        self,
        claim: Claim,
        name: str,
        value: str,
        cache: float | None,
        copy: bool = False,
        call: tuple[str | None, str | None] = (None, None),
    ) -> Future[str | None]:
        self._stored.setdefault(name, value)
        if plain := self._names.get(name):
            self._item.steps[plain], self._shown[plain] = json.loads(value), json.loads(value)
        if cache:
            self._for_cache.add(name)
        if call[0] and "provider" in json.loads(call[0]):
            self._calls[name] = calls.to_call("1", claim.key, json.loads(call[0]), json.loads(call[1] or "null"), value)
        return known(value)

    def then(self, claim: Claim, statement: Statement, *values: Any) -> Future[Any]:
        if statement is not calls.note_holder:  # Each set of items has steps of its own here.
            {steps.share: self._share, calls.discard: self._discard}[statement](*values)  # type: ignore[index, operator]
        return known(None)

    def names(self) -> dict[str, None]:
        return dict.fromkeys(self._stored)

    def calls(self) -> list[Call]:
        return sorted(self._calls.values(), key=lambda call: call.at)

    def _share(self, shared: bool) -> None:
        for name in self._for_cache & self._stored.keys():
            if shared:
                self._item.cache[self._item.job.name, name] = self._stored[name]
            elif self._item.cache.get((self._item.job.name, name)) is self._stored[name]:
                del self._item.cache[self._item.job.name, name]

    def _discard(self, name: str, new_name: str) -> None:
        self._stored[new_name] = self._stored.pop(name)
        self._calls[new_name] = replace(self._calls.pop(name), discarded=True)
