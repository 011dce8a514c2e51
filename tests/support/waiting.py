"""Waiting on a condition instead of sleeping."""

import time

# Quick enough to add little to a test, slow enough to leave the CPU to what is being waited for.
POLL_SECONDS = 0.02


def wait_until(condition, timeout=30, message=None):
    """Call `condition` until it returns something truthy, and return that. Fail after `timeout` seconds.

    `message` says what was awaited. It may be a function, which is called only on failure.
    """
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            awaited = message() if callable(message) else message or getattr(condition, "__name__", condition)
            raise AssertionError(f"gave up after {timeout} s: {awaited} (last value: {value!r})")
        time.sleep(POLL_SECONDS)
    return value
