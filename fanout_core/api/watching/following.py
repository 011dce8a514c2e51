"""Turning readings of a task into one subscriber's events."""

from typing import Any

from fanout_core.model.errors import InvalidInput
from fanout_core.model.values import Event
from fanout_core.store.task.events import Reading

MAX_EVENT_ID = 2**63 - 1


class Follower:
    """One subscriber's place. Readings may overlap, or be older than one that it has had; it never goes back."""

    def __init__(self, after: int | None) -> None:
        if after is not None and (type(after) is not int or not 0 <= after <= MAX_EVENT_ID):
            raise InvalidInput(f"after must be the id of an event, not {after!r:.60}", "after")
        self.position = after
        self.done = False
        self._version: tuple[int, ...] = ()
        self._shown: dict[str, Any] | None = None
        self._shown_upto = 0  # Stored progress up to this event is older than what has been shown.

    def advance(self, reading: Reading) -> list[Event]:
        """The events that are new to this subscriber."""
        events = []
        first = self._shown is None
        position = reading.start if self.position is None else self.position
        if first:
            events.append(self._show(reading, position))
        if position < reading.start or (first and position > reading.last_event):
            missed = reading.start - position if position < reading.start else None
            position = reading.start
            events.append(Event("reset", position, reading.at, {"missed": missed}))
        for event in reading.events:
            if event.id <= position:
                continue
            if event.kind == "log":
                events.append(event)
            elif event.id > self._shown_upto:
                self._shown = event.data
                events.append(event)
        self.position = position = max(position, reading.end)
        if reading.complete and position == reading.end and reading.version >= self._version:
            if reading.progress != self._shown:
                events.append(self._show(reading, position))
            self._version = reading.version
            if reading.final is not None:
                self.done = True
                events.append(Event("done", position, reading.at, reading.final.as_dict()))
        return events

    def _show(self, reading: Reading, position: int) -> Event:
        self._shown, self._shown_upto, self._version = reading.progress, reading.last_event, reading.version
        return Event("progress", position, reading.at, dict(reading.progress))
