"""Handlers made at random, from a seed, of calls, steps, limits, failures, timeouts and cancels."""

import asyncio
import random
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager

import pytest

from fanout_core import PermanentError
from tests.sharing.watching import wait_for_line
from tests.support.postgres import query
from tests.support.waiting import wait_until

LIMITS = {"a": 3, "b": 2}  # Low enough that a busy machine fills them too.
ITEMS = 80


class Evidence:
    """What the handlers saw. A step is named by its task, its item and its name."""

    def __init__(self):
        self.lock = threading.Lock()
        self.inside, self.peaks = Counter(), Counter()
        self.finished, self.repeated = set(), []
        self.endings = defaultdict(list)

    @contextmanager
    def calling(self, limits):
        with self.lock:
            self.inside.update(limits)
            self.peaks |= self.inside
        try:
            yield
        finally:
            with self.lock:
                self.inside.subtract(limits)

    @contextmanager
    def stepping(self, ctx, step, may_time_out):
        if step in self.finished:
            self.repeated.append(step)
        yield
        if not (may_time_out and ctx.cancelled):  # Only the timeout ends a failed run's wait for its steps.
            self.finished.add(step)

    @contextmanager
    def running(self, item, ctx):
        try:
            yield
        except BaseException as error:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            self.endings[ctx.task_id, item.key].append(str(error) if isinstance(error, Exception) else "stopped")
            raise
        self.endings[ctx.task_id, item.key].append("returned")


class Program:
    """One run. Each choice depends only on the seed and a part's path, so a retry takes the same steps."""

    def __init__(self, evidence, item, ctx):
        self.evidence, self.ctx, self.key = evidence, ctx, item.key
        self.seed, self.hangs, self.may_time_out = item.data

    def pick(self, path, *choices):
        return random.Random(f"{self.seed}/{path}").choice(choices)

    def step(self, path):
        step = (int(self.ctx.task_id), int(self.key), path)
        return self.evidence.stepping(self.ctx, step, self.may_time_out)

    def maybe_fail(self, path):
        if self.pick(path + "!", *range(5)) == 0:
            raise PermanentError(f"corrupt at {path}")
        if self.ctx.attempt == 1:
            raise ConnectionError(f"down at {path}")

    def is_stuck(self, path):
        return self.hangs and self.ctx.attempt == 1 and self.pick(path + "?", True, False, False)

    def call(self, path, limits, stuck=False):
        with self.evidence.calling(limits):
            while (stuck or self.is_stuck(path)) and not self.ctx.cancelled:
                time.sleep(0.005)
            time.sleep(0.01)

    async def acall(self, path, limits):
        with self.evidence.calling(limits):
            await asyncio.sleep(3600 if self.is_stuck(path) else 0.01)

    def free_limits(self, limits):
        return [name for name in LIMITS if all(name > outer for outer in limits)]

    def part(self, path, limits=()):
        kind = (
            "call"
            if len(path) > 4
            else self.pick(path, "call", "fail", "step", "step", "limit", "limit", "both", "both")
        )
        if kind == "fail":
            self.maybe_fail(path)
        elif kind == "step":
            self.ctx.step(path, lambda: self.inside_step(path, limits))
        elif kind == "limit" and self.free_limits(limits):
            with self.ctx.limit(name := self.pick(path + "l", *self.free_limits(limits))):
                self.part(path + "0", (*limits, name))
        elif kind == "both":
            self.part(path + "0", limits)
            self.part(path + "1", limits)
        else:
            self.call(path, limits)

    def inside_step(self, path, limits):
        with self.step(path):
            self.part(path + "0", limits)

    def counted_call(self, path, limits):
        """A step or a thread, which uses the permits around it even if it outlives their blocks."""

        async def in_step():
            with self.step(path):
                await self.acall(path, limits)

        def on_thread():
            with self.step(path):
                self.call(path, limits)

        kind = self.pick(path + "c", in_step, on_thread, None)
        return self.ctx.astep(path, kind) if kind else asyncio.to_thread(self.call, path, limits)

    async def fail_soon(self, path):
        await asyncio.sleep(self.pick(path + "t", 0, 0.005, 0.015))
        self.maybe_fail(path)

    async def side_by_side(self, path, parts):
        if self.pick(path + "g", True, False):
            await asyncio.gather(*parts)
        else:
            async with asyncio.TaskGroup() as group:
                for part in parts:
                    group.create_task(part)

    async def apart(self, path, limits=()):
        kinds = ["step", "limit", "limit", "limit", "fallback", "sibling", "sibling", "counted"]
        kind = "call" if len(path) > 4 else self.pick(path, *kinds, *([] if limits else ["split"] * 4))
        if kind == "step":

            async def inside():
                with self.step(path):
                    await self.apart(path + "0", limits)

            await self.ctx.astep(path, inside)
        elif kind == "limit" and self.free_limits(limits):
            async with self.ctx.limit(name := self.pick(path + "l", *self.free_limits(limits))):
                await self.apart(path + "0", (*limits, name))
        elif kind == "split":
            await self.side_by_side(path, [self.apart(path + "0"), self.apart(path + "1"), self.fail_soon(path)])
        elif kind == "sibling":
            await self.side_by_side(path, [self.counted_call(path + "0", limits), self.fail_soon(path)])
        elif kind == "counted":
            await self.counted_call(path + "0", limits)
        elif kind == "fallback" and (self.hangs or path in ("p", "p0")):
            try:
                await asyncio.wait_for(asyncio.to_thread(self.call, path, limits, stuck=True), 0.01)
            except TimeoutError:
                return
        else:
            await self.acall(path, limits)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_outcomes_steps_and_permits_hold_however_a_run_ends(app, url, start, seed):
    evidence = Evidence()
    app.queue("default", concurrency=None)
    for name, concurrency in LIMITS.items():
        app.limit(name, concurrency=concurrency)

    def plain(item, ctx):
        with evidence.running(item, ctx):
            Program(evidence, item, ctx).part("p")

    async def awaited(item, ctx):
        with evidence.running(item, ctx):
            await Program(evidence, item, ctx).apart("p")

    tasks = []
    for handler in (plain, awaited):
        for hangs in (False, True):
            job = app.job(f"{handler.__name__}_{hangs:d}", timeout=0.25 if hangs else 60, retries=1, backoff=0)(handler)
            tasks.append(job.submit([[f"{seed} {job.name} {n}", hangs, hangs] for n in range(ITEMS)]))
    cancelled = job.submit([[f"{seed} cancelled {n}", False, True] for n in range(ITEMS * 10)])
    start(threads=24)
    wait_until(lambda: cancelled.status().settled >= 10, timeout=60)
    cancelled.cancel()
    app.wait([*tasks, cancelled], 120)

    seen = Counter()
    for task in (*tasks, cancelled):
        for record in task.items():
            endings = evidence.endings[task.id, record.key]
            seen.update(ending.split()[0] for ending in endings)
            assert all(ending.startswith(("down", "stopped")) for ending in endings[:-1]), (record, endings)
            assert (record.state == "succeeded") == (endings[-1:] == ["returned"]), (record, endings)
            if record.state == "failed":
                assert ("timed out" if endings[-1] == "stopped" else endings[-1]) in record.error, (record, endings)
    assert min(seen[ending] for ending in ("returned", "down", "corrupt", "stopped")) >= 5, seen

    # A success deletes its item's steps.
    unfinished = set(query(url, "SELECT task_id, position FROM fanout.item WHERE state <> 'succeeded'"))
    expected = {step for step in evidence.finished if step[:2] in unfinished}
    assert expected and expected <= set(query(url, "SELECT task_id, position, name FROM fanout.step"))
    assert evidence.repeated == []

    for name in LIMITS:
        wait_for_line(app, running=0, waiting=0, name=name)
    assert evidence.peaks == LIMITS
