"""One reader for each watched task, shared by all its subscribers.

A subscriber holds only its place. One that has just come, or has fallen behind, reads from the database itself until it
has caught up, so a stalled one costs nothing and holds nobody back.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import structlog

from fanout_core.api.watching.following import Follower
from fanout_core.model.errors import DatabaseUnavailable
from fanout_core.model.values import Event
from fanout_core.store.connection import listener
from fanout_core.store.connection.database import Database
from fanout_core.store.task import events
from fanout_core.store.task.events import Reading

_POLL = 1.0  # Seconds between reads, in case a notification was missed.
_READINGS_KEPT = 8
_CONNECTIONS = 2  # For the shared readers, and again for catching up, so that neither waits for slow requests.

log = structlog.get_logger(__name__)


class _Reads:
    """Reading events off the event loop, on threads and connections of its own."""

    def __init__(self, db: Database) -> None:
        self._db = db.with_pool(_CONNECTIONS)
        self._threads = ThreadPoolExecutor(_CONNECTIONS, "fanout-events")

    async def read(self, task_id: int, after: int | None) -> Reading | None:
        """Waits through an outage of the database."""
        while True:
            with suppress(DatabaseUnavailable):
                return await asyncio.wrap_future(self._threads.submit(events.read, self._db, task_id, after))
            await asyncio.sleep(_POLL)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._db.close()


class Feed:
    """`changed` is set, and replaced, whenever there is a new reading or the reader has ended."""

    def __init__(self, notifications: listener.Listener, reads: _Reads, task_id: int, after: int | None) -> None:
        self.subscribers = 0
        self.recent: deque[Reading] = deque(maxlen=_READINGS_KEPT)
        self.changed = asyncio.Event()
        self.reader = asyncio.create_task(self._read_on(notifications, reads, task_id, after))
        self.reader.add_done_callback(self._ended)

    async def _read_on(self, notifications: listener.Listener, reads: _Reads, task_id: int, after: int | None) -> None:
        loop, notified = asyncio.get_running_loop(), asyncio.Event()

        def notify(_payload: str) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(notified.set)

        with notifications.subscribed(listener.TASK, str(task_id), notify):
            while True:
                # What happens just after a notification gets none of its own.
                pause = listener.COALESCE if notified.is_set() else _POLL
                notified.clear()
                if (reading := await reads.read(task_id, after)) is None:
                    return
                if after is None:
                    after = reading.last_event
                    continue
                after = reading.end
                if reading.events or not self.recent or reading.version != self.recent[-1].version:
                    self.recent.append(reading)
                    self.changed.set()
                    self.changed = asyncio.Event()
                if not reading.complete:
                    notified.set()
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await notified.wait()

    def _ended(self, reader: asyncio.Task[None]) -> None:
        if not reader.cancelled() and reader.exception():
            log.error("event_reader_failed", exc_info=reader.exception())
        self.changed.set()


class Feeds:
    """Each event loop has feeds of its own, on the same few connections."""

    def __init__(self, db: Database, notifications: listener.Listener) -> None:
        self._notifications = notifications
        self._shared, self._catching_up = _Reads(db), _Reads(db)
        self._feeds: dict[tuple[asyncio.AbstractEventLoop, int], Feed] = {}
        self._stopped = False

    async def follow(self, task_id: int, follower: Follower) -> AsyncGenerator[list[Event], None]:
        """Yield a subscriber's events until `done`. It ends early if the task is deleted or the server stops."""
        reading = await self._catching_up.read(task_id, follower.position)
        if reading is None:
            return
        last_event = reading.last_event
        yield follower.advance(reading)
        if follower.done or self._stopped:
            return
        with self.subscribed(task_id, last_event) as feed:
            while not (follower.done or feed.reader.done()):
                changed, position = feed.changed, follower.position or 0
                oldest = feed.recent[0].start if feed.recent else last_event
                if position >= oldest:
                    readings = [each for each in feed.recent if each.end >= position]
                elif reading := await self._catching_up.read(task_id, position):
                    readings = [reading]
                else:
                    return
                if new := [event for each in readings if not follower.done for event in follower.advance(each)]:
                    yield new
                if position >= oldest and not follower.done:
                    await changed.wait()

    def stop(self) -> None:
        """End every stream. Its client reconnects to another server with Last-Event-ID."""
        self._stopped = True
        for feed in self._feeds.values():
            feed.reader.cancel()

    def close(self) -> None:
        self._shared.close()
        self._catching_up.close()

    @contextmanager
    def subscribed(self, task_id: int, after: int | None = None) -> Iterator[Feed]:
        """The task's feed. A new one reads on from the event `after`, or from the latest."""
        feed = self._feeds.get(key := (asyncio.get_running_loop(), task_id))
        if feed is None or feed.reader.done():
            feed = self._feeds[key] = Feed(self._notifications, self._shared, task_id, after)
        feed.subscribers += 1
        try:
            yield feed
        finally:
            feed.subscribers -= 1
            if not feed.subscribers:
                feed.reader.cancel()
                if self._feeds.get(key) is feed:
                    del self._feeds[key]
