"""Parsers that misbehave, for a process of their own to run."""

import os
import time
from pathlib import Path

from fanout_core.files import bounded


def pid():
    yield os.getpid()


def count(until):
    yield from range(until)
    raise KeyError("the end")


def hoard(mebibytes, allowed=0):
    bounded.allow(memory=allowed * 2**20)
    held = b"x" * (mebibytes * 2**20)
    yield len(held) >> 20


def spin(note=None):
    if note:
        Path(note).write_text(str(os.getpid()))
    while True:
        pass
    yield


def plod(steps):
    for _ in range(steps):
        began = time.process_time()
        while time.process_time() - began < 0.05:
            pass
        bounded.allow()
    yield "done"


def die(number):
    os.kill(os.getpid(), number)
    yield


def meet(folder, name, other):
    Path(folder, name).touch()
    while not Path(folder, other).exists():
        time.sleep(0.01)
    yield name
