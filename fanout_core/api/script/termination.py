"""SIGTERM to a script that runs its own worker. By default it would end the script, and every call under way."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def put_off(stop: Callable[[], None]) -> Iterator[None]:
    """In the block, the first SIGTERM calls `stop`, and the script exits at the block's end.

    A program's own handler stays in force, and only the main thread can have one.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    pid, terminated = os.getpid(), False

    def handle(number: int, _frame: object) -> None:
        nonlocal terminated
        if os.getpid() != pid:  # A multiprocessing pool ends its forks with SIGTERM, and waits for them.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif not terminated:
            terminated = True
            stop()

    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if terminated:
            raise SystemExit(128 + signal.SIGTERM)
