"""What cannot wait for a batch stops its task, says what to do, and pays full price only if asked."""

import pytest

from fanout_core.supervisor.inline import inline_worker
from tests.economy.app import QUICK
from tests.economy.conftest import prompts, run
from tests.support.postgres import tables_with
from tests.support.results import results

SECRET = {"domain": "example.test", "name": "TOKEN", "value": "hidden-0123456789"}
SHELL = {"type": "shell", "environment": {"network_policy": {"type": "allowlist", "domain_secrets": [SECRET]}}}
FOUND = {"type": "tool_search_output", "tools": [{"type": "mcp", "authorization": SECRET["value"]}]}


@pytest.mark.parametrize(
    ("protocol", "fields", "reason"),
    [
        ("openai", {"tools": [SHELL]}, "a tool's credential"),
        ("openai", {"input": [FOUND]}, "a tool's credential"),
        ("anthropic", {"max_tokens": 0}, "`max_tokens` of 0"),
        ("anthropic", {"fallback_credit_token": SECRET["value"]}, "`fallback_credit_token`"),
        ("anthropic", {"billing_policy": {"bill_to": "user_profile"}}, "a bill to a user's profile"),
    ],
)
def test_a_request_that_a_batch_would_not_take_or_that_holds_a_secret(app, url, shop, ask, fields, reason):
    status = run(app.job("work", **QUICK)(lambda item, ctx: ask(1, extra_body=fields)), [1]).status()
    assert (status.state, shop.sizes, tables_with(url, SECRET["value"])) == ("paused", [], set())
    assert reason in status.error


def test_a_schema_may_have_a_property_that_is_named_like_a_credential(app, ask):
    schema = {"type": "object", "properties": {"headers": {"type": "string"}, "authorization": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    job = app.job("work", **QUICK)(lambda item, ctx: ask.client.responses.create(model="m", input="a", tools=tools).id)
    assert run(job, [1]).status().state == "completed"


def test_a_batch_that_fails_for_a_spending_limit_is_not_taken_for_a_full_queue(app, shop, ask):
    shop.invalid = lambda body: "project_spend_limit_exceeded"
    with inline_worker(app):
        task = app.job("work", **QUICK)(lambda item, ctx: ask(1)).submit([1], economy=True)
        status = task.wait(10, stop_on_pause=True)
    assert (status.state, status.failed, shop.sizes) == ("paused", 0, [1])
    assert "project_spend_limit_exceeded" in status.error


def test_a_call_in_a_listing_can_be_paid_for_in_a_sample(app, shop, ask):
    job = app.job("work", **QUICK)(lambda item, ctx: ask(item.data))
    job.items(lambda params: list(ask("abc")))
    assert "in a listing cannot wait for its answer; resume it without" in run(job, None).status().error
    task = run(job, None, economy=False, sample=1)
    task.resume(economy=True)
    assert (results(task.run(progress=False)), len(shop.plain), shop.sizes) == (list("abc"), 2, [2])


def test_a_call_in_on_item_says_why_and_loses_no_outcome(app, shop, ask):
    job = app.job("work", retries=0, **QUICK)(lambda item, ctx: item.data)
    job.on_item(lambda record, connection: ask(record.result))
    task = run(job, ["a"])
    assert ("in on_item cannot wait for its answer; move" in task.status().finish_error, shop.plain) == (True, [])
    task.resume(economy=False)
    task.retry_failed()
    assert (task.run(progress=False).status().finish_error, prompts(shop)) == (None, ["a"])


def test_a_call_in_on_pause_fails_that_hook_and_says_why(app, url, shop, ask):
    job = app.job("work", **QUICK)(lambda item, ctx: ask(item.data))
    job.on_pause(lambda task: ask("why"))
    assert (run(job, range(3), sample=1).status().paused_by, shop.plain) == ("sample", [])
    assert "event" in tables_with(url, "in on_pause cannot wait for its answer; make that call with")


def test_a_call_in_a_job_with_batch(app, shop, ask):
    job = app.job("work", batch=2, **QUICK)(lambda items, ctx: [ask(item.data) for item in items])
    task = run(job, ["a", "b"])
    assert ("declare the job without `batch`" in task.status().error, shop.plain) == (True, [])
    task.resume(economy=False)
    assert results(task.run(progress=False)) == prompts(shop) == ["a", "b"]
