"""One LISTEN connection, outside any pool. Notifications are hints: every subscriber also polls."""

import os
import select
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import psycopg2
from psycopg2.extensions import connection

from fanout_core.model.errors import FanoutError
from fanout_core.store.connection import connecting, watchdog
from fanout_core.store.connection.database import Database, reconnect_delay

WORK = "fanout_work"  # A queue that may have work, or '' for any.
STOP = "fanout_stop"  # A task that is being cancelled.
LIMIT = "fanout_limit"  # A process whose turn at a limit has come.
TASK = "fanout_task"  # A task that has changed. Progress is announced at most once in COALESCE seconds.
COALESCE = 0.1

_PING_EVERY = 5.0  # A connection that has gone silent is noticed within twice this.

Callback = Callable[[str], None]


class Listener:
    """Calls subscribers, on its own thread, with each payload; and with '' after connecting, as some may be missed."""

    def __init__(self, db: Database, *channels: str) -> None:
        self._db = db
        self._channels = channels
        self._lock = threading.Lock()
        self._subscribers: dict[tuple[str, str | None], list[Callback]] = {}
        self._stopper: socket.socket | None = None
        self._pid = os.getpid()

    @property
    def is_open(self) -> bool:
        """Whether a subscriber would share a connection that an earlier one opened."""
        return self._stopper is not None and self._pid == os.getpid()

    @contextmanager
    def subscribed(self, channel: str, payload: str | None, callback: Callback) -> Iterator[None]:
        """Hear one payload of a channel, or all with None, for the length of the block. `callback` must be quick."""
        with self._lock:
            self._subscribers.setdefault((channel, payload), []).append(callback)
            if self._stopper is None or self._pid != os.getpid():
                self._pid = os.getpid()
                self._stopper, stop = socket.socketpair()
                threading.Thread(target=self._run, args=(stop,), name="fanout-listener", daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._subscribers[channel, payload].remove(callback)
                if not self._subscribers[channel, payload]:
                    del self._subscribers[channel, payload]

    def close(self) -> None:
        """End the connection. A later subscriber opens a new one."""
        with self._lock:
            if self._stopper is not None:
                self._stopper.close()
                self._stopper = None

    def _run(self, stop: socket.socket) -> None:
        failures = 0
        with stop:
            while True:
                try:
                    address = self._db.address
                    with closing(connecting.connect(address.listen_url or address.url)) as held:
                        _execute(held, "; ".join(f"LISTEN {channel}" for channel in self._channels))
                        failures = 0
                        self._relay(held, stop)
                        return
                except (psycopg2.Error, FanoutError):
                    failures += 1
                    if _readable([stop.fileno()], reconnect_delay(failures)):
                        return

    def _relay(self, held: connection, stop: socket.socket) -> None:
        with self._lock:
            everyone = [callback for callbacks in self._subscribers.values() for callback in callbacks]
        for callback in everyone:
            callback("")
        while True:
            heard = dict.fromkeys((note.channel, note.payload) for note in held.notifies)
            held.notifies.clear()
            for channel, payload in heard:
                with self._lock:
                    callbacks = [each for key in (payload, None) for each in self._subscribers.get((channel, key), ())]
                for callback in callbacks:
                    callback(payload)
            ready = _readable([held.fileno(), stop.fileno()], _PING_EVERY)
            if stop.fileno() in ready:
                return
            if ready:
                held.poll()
            else:
                _execute(held, "SELECT 1")


def _execute(held: connection, sql: str) -> None:
    with watchdog.deadline(held, _PING_EVERY), held.cursor() as cursor:
        cursor.execute(sql)


def _readable(descriptors: list[int], timeout: float) -> list[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(timeout * 1000)]
