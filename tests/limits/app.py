"""Async jobs on a queue with `per_process`."""

import asyncio
import os
import signal
import threading
from pathlib import Path

from tests.support.app import app, note

__all__ = ["app"]

app.queue("wide", concurrency=None, per_process=2000)
running = set()


@app.job("wide", "wide", backoff=0.02)
async def wide(item, ctx):
    """Waits for the gate that the task names. The item `killer` kills its process once the others are under way."""
    running.add(item.key)
    try:
        if len(running) == 2000:
            note("full", threads=threading.active_count())
        if item.data == "killer":
            await asyncio.sleep(0)
            while len(running) < 2000 and not Path(os.environ["RUN_LOG"]).read_text():
                await asyncio.sleep(0.01)
            note("kill", beside=len(running) - 1)
            os.kill(os.getpid(), signal.SIGKILL)
        while not Path(os.environ["RUN_LOG"]).with_name(f"gate-{ctx.params['gate']}").exists():
            await asyncio.sleep(1)
        await asyncio.sleep(0.03)
    finally:
        running.discard(item.key)
