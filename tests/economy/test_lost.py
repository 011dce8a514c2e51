"""A batch that cannot be reached is paid for again only if the user asks, and leaves no files that could be deleted."""

import pytest

from fanout_core.providers.economy import collector
from fanout_core.store.run import orders
from fanout_core.supervisor.inline import inline_worker
from tests.economy.conftest import both, calls_out, prompts, run
from tests.economy.test_steering import hold, stopped
from tests.support.batch_vendor import HANG_UP
from tests.support.postgres import query
from tests.support.results import results
from tests.support.vendor import refusal
from tests.support.waiting import wait_until


def lose(shop, status=404):
    """The first batch."""
    shop.before = lambda method, path: refusal(status) if shop.batches and shop.batches[0].id in path else None


def go_on(task):
    return task.run(progress=False).status()


@both
@pytest.mark.parametrize("status", [404, 403])
def test_a_batch_out_of_reach_is_ordered_again_only_if_asked(shop, work, status):
    lose(shop, status)
    task = run(work, ["a", "b"])
    assert f"its batch {shop.batches[0].id} gave HTTP {status}" in task.status().error
    assert f"`fanout resume {task.id} --reorder`" in task.status().error
    for options in ({}, {"economy": True}):
        task.resume(**options)
        assert (go_on(task).state, shop.sizes) == ("paused", [2])
    task.resume(reorder=True)
    assert (go_on(task).succeeded, results(task), shop.sizes, shop.plain) == (2, ["a", "b"], [2, 2], [])
    assert "fanout-" not in str([about["filename"] for about, _ in shop.files.values()])


def test_one_that_is_back_within_reach_is_collected_and_not_given_up(app, shop, work):
    hold(shop)
    lose(shop)
    with inline_worker(app):
        task = work.submit(["a"], economy=True)
        task.wait(60, stop_on_pause=True)
    looks = []
    shop.before = lambda method, path: looks.append(path)
    task.resume(reorder=True)
    with inline_worker(app):
        wait_until(lambda: len(looks) > 1)
        lose(shop)  # That was not asked for.
        assert task.wait(60, stop_on_pause=True).state == "paused"
        shop.before = lambda method, path: None
        hold(shop, False)
        wait_until(lambda: not task.waiting().batches)
        task.resume()
        assert (task.wait(60).succeeded, shop.sizes, shop.leftovers) == (1, [1], [])


def test_a_cancelled_task_that_waits_for_one_says_how_to_end(app, shop, work):
    lose(shop, 403)
    with inline_worker(app):
        task = work.submit(["a"], economy=True)
        task.wait(60, stop_on_pause=True)
        task.cancel()
        wait_until(lambda: "--reorder" in task.waiting().message, timeout=5)
        task.resume(reorder=True)
        assert (task.wait(60).cancelled, shop.sizes) == (1, [1])


def test_a_script_that_is_run_again_can_give_up_the_stopped_ones_batch(app, shop, work):
    stopped(app, shop, work, ["a"], 1)
    lose(shop)
    hold(shop, False)
    task = run(work, ["a"])
    assert f"`fanout resume {task.id} --reorder`" in task.status().error
    task.resume(reorder=True)
    assert (go_on(task).succeeded, shop.sizes, shop.plain) == (1, [1, 1], [])


@pytest.mark.parametrize("way", ["reorder", "full_price", "cancel"])
def test_a_batch_whose_answers_were_deleted_leaves_no_other_file(shop, work, way):
    shop.vendor.instead = lambda asked: refusal(500) if len(shop.vendor.asked) == 1 else None

    def delete_answers(method, path):
        if (file := shop.batches and shop.batches[0].about.get("output_file_id")) in list(shop.files):
            shop.files.pop(file)[1].close()

    shop.after = delete_answers
    task = run(work, ["a", "b"])
    assert (task.status().state, len(shop.leftovers)) == ("paused", 2)
    if way == "cancel":
        task.cancel()
    else:
        task.resume(reorder=True) if way == "reorder" else task.resume(economy=False)
    assert (go_on(task).succeeded, task.status().done, shop.leftovers) == (0 if way == "cancel" else 2, True, [])


def test_one_that_has_long_been_out_of_reach_loses_its_input_and_is_named(app, url, shop, work, monkeypatch):
    hold(shop)
    with inline_worker(app):
        task = work.submit(["a"], economy=True)
        wait_until(lambda: calls_out(task) == 1)
    query(url, "UPDATE fanout.provider_order SET created_at = created_at - interval '3 days'")
    monkeypatch.setattr(collector, "_OUT_OF_REACH", 2)
    lose(shop, 503)
    task.cancel()
    assert (go_on(task).done, shop.leftovers) == (True, [])
    said = f"could not delete all the files of the batch {shop.batches[0].id}"
    assert query(url, f"SELECT 1 FROM fanout.event WHERE data::text LIKE '%%{said}%%'")


@pytest.mark.parametrize("protocol", ["anthropic"])
def test_a_batch_that_another_collector_has_just_found_is_not_taken_for_missing(url, shop, work, monkeypatch):
    """A task and its heir both follow an order. The search passes over the batches that orders are known to have."""
    shop.after = lambda method, path: HANG_UP if method == "POST" and len(shop.batches) == 1 else None
    known_batches, searches = orders.known_batches, []

    def after_the_other(db):
        searches.append(1)
        if len(searches) == 1:  # The search has been in vain for long.
            query(url, "UPDATE fanout.provider_order SET missed_at = now() - interval '1 hour'")
            return {shop.batches[0].id}
        query(url, f"UPDATE fanout.provider_order SET batch = '{shop.batches[0].id}'")
        return known_batches(db)

    monkeypatch.setattr(orders, "known_batches", after_the_other)
    assert (results(run(work, ["a"])), prompts(shop), shop.leftovers) == (["a"], ["a"], [])
