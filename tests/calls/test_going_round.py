"""What is asked again and again ends, and sees what has changed."""

import asyncio
from types import SimpleNamespace

import pytest

from fanout_core.runtime.broker.step_client import StepClient


def run(job, items, **options):
    return job.run(items, progress=False, **options)


@pytest.mark.parametrize("own", [None, 0], ids=["the job's", "its own"])
def test_a_loop_of_calls_that_never_ends_fails_by_its_timeout_and_its_retries(app, vendor, own):
    client, runs = app.provider("agent").async_client(base_url=vendor.url), []

    @app.job("endless", timeout=60 if own == 0 else 0.5, retries=1, backoff=0)
    async def endless(item, ctx):
        runs.append(1)
        for turn in range(len(runs)):
            await client.post("/turns", json=turn)
        if len(runs) < 5:
            await asyncio.wait_for(asyncio.Event().wait(), own)

    assert (run(endless, [1]).item("0").state, len(runs)) == ("failed", 2)


def test_calls_side_by_side_all_know_which_answers_were_discarded(app):
    """Or one of them would take the same bad answer again, from the cache or from an earlier task."""
    claim, seen = SimpleNamespace(task_id=1, position=0, token=1, earlier_steps=None), []
    client = StepClient(app.backend.db)
    for name in "ab":
        client.load(claim, name, None).add_done_callback(lambda _: seen.append(claim.earlier_steps))
    client.close()
    client.run()
    assert seen == [{}, {}]
