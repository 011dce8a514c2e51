"""Replacing a process that has leaked, or has run its share of items."""

from collections import Counter

import pytest

from fanout_core import InvalidInput
from fanout_core.model.settings import load_settings
from tests.support.waiting import wait_until

LEAKING = """
import resource, psutil
leaked = []

@app.job("leak", retries=1, backoff=0)
def leak(item, ctx):
    if not leaked and os.environ.get("ROOM"):
        room = psutil.Process().memory_info().vms + int(os.environ["ROOM"])
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
    try:
        leaked.append(b"x" * 70_000_000)
    except MemoryError as error:
        if item.data > 4:
            raise RuntimeError("cannot parse") from error
        raise
    return os.getpid()
"""


def items_by_process(task):
    return list(Counter(item.result for item in task.items()).values())


@pytest.mark.slow
def test_a_memory_error_gets_a_fresh_process(fleet, program):
    program(LEAKING)
    worker = fleet.worker(threads=1, ROOM=260_000_000)
    task = fleet.client.submit("leak", range(8))
    assert task.wait(90).succeeded == 8
    assert [line["reason"] for line in worker.logs("process_recycling")] == ["an item ran out of memory"] * 2
    assert not worker.logs("process_died")


@pytest.mark.slow
def test_a_process_above_its_size_is_replaced(fleet, program):
    program(LEAKING)
    fleet.worker("--max-memory-per-process", "230Mi", threads=1)
    task = fleet.client.submit("leak", range(5))
    assert task.wait(90).succeeded == 5
    assert items_by_process(task) == [3, 2]


def test_a_process_that_has_had_its_items_starts_no_more_and_cuts_none_short(fleet, program):
    program("""
        app.limit("api", concurrency=1)

        @app.job("slow")
        def slow(item, ctx):
            note("start")
            with ctx.limit("api"):
                wait_at("go")
            return os.getpid()

        app.job("quick")(lambda item, ctx: os.getpid())
    """)
    worker = fleet.worker("--max-items-per-process", 2, threads=3, FANOUT_GRACE=0)
    slow = fleet.client.submit("slow", range(2))
    [old] = {line["pid"] for line in fleet.wait_for_notes("start", 2)}
    quick = fleet.client.submit("quick", [1])
    assert quick.wait(60).succeeded == 1 and next(quick.items()).result != old

    fleet.open("go")
    slow.wait(60)
    assert ([item.result for item in slow.items()], len(fleet.notes("start"))) == ([old] * 2, 2)
    wait_until(lambda: old not in [child.pid for child in worker.children()])
    assert {line["level"] for line in worker.logs()} == {"info"}


@pytest.mark.parametrize(("text", "size"), [("512Mi", 2**29), ("1.5GiB", 3 * 2**29), ("800 MB", 8e8), ("2g", 2e9)])
def test_sizes(monkeypatch, text, size):
    monkeypatch.setenv("FANOUT_MAX_MEMORY_PER_PROCESS", text)
    assert load_settings().max_memory_per_process == size


@pytest.mark.parametrize("text", ["512", "0Mi", "-1Gi", "lots"])
def test_bad_sizes(monkeypatch, text):
    monkeypatch.setenv("FANOUT_MAX_MEMORY_PER_PROCESS", text)
    with pytest.raises(InvalidInput, match=r"FANOUT_MAX_MEMORY_PER_PROCESS.*such as 512Mi"):
        load_settings()
