"""Asking whether a process has ended."""

from contextlib import suppress

import psutil


def is_running(process):
    """Takes a pid or a psutil.Process, which notices if its pid has been used again. A zombie has ended."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
