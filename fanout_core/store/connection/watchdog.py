"""Deadlines for statements. Keepalives cannot notice a proxy that accepts bytes and forwards none."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from psycopg2.extensions import connection

_TICK = 0.25


class _Watchdog:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._deadlines: dict[connection, float] = {}
        self._thread: threading.Thread | None = None

    @contextmanager
    def deadline(self, watched: connection, seconds: float) -> Iterator[None]:
        """Break the connection if the block outlasts `seconds`, which makes the blocked call raise."""
        with self._lock:
            self._deadlines[watched] = time.monotonic() + seconds
            if self._thread is None:
                self._thread = threading.Thread(target=self._watch, name="fanout-watchdog", daemon=True)
                self._thread.start()
        try:
            yield
        finally:
            with self._lock:
                self._deadlines.pop(watched, None)

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK)
            with self._lock:
                for overdue in [each for each, due in self._deadlines.items() if due < time.monotonic()]:
                    del self._deadlines[overdue]
                    with suppress(Exception), socket.socket(fileno=os.dup(overdue.fileno())) as sock:
                        sock.shutdown(socket.SHUT_RDWR)


_watchdog = _Watchdog()
os.register_at_fork(after_in_child=_watchdog.reset)
deadline = _watchdog.deadline
