"""The economy tasks of a chaos run. They follow no script, and are judged by the provider's own bill."""

import os
from collections import Counter
from functools import cache

from fanout_core.providers.economy.protocol import Protocol
from tests.support.vendor import KEY, MODEL, PRICE, PRICES

JOB, ITEMS = "economy", 10
EVERY = 3  # Seconds between its tasks.
STEERINGS = [None, "pause", "cancel_retry"]
PROTOCOLS = {"openai": ("/v1", "/chat/completions"), "anthropic": ("", "/v1/messages")}
FORGET = (
    "".join(
        f"DELETE FROM {table} WHERE {column} IN (SELECT id FROM fanout.task WHERE job = '{JOB}');"
        for tables, column in [
            (["chaos.claim", "chaos.item_change", "chaos.task_change"], "task"),
            (["fanout.item", "fanout.spending", "fanout.step"], "task_id"),
            (["fanout.task"], "id"),
        ]
        for table in tables
    )
    + f"DELETE FROM fanout.job_spending WHERE job = '{JOB}'"
)


def declare(app):
    Protocol.shows_within = 6  # The mock lists a batch at once.
    url = os.environ["BATCH_VENDOR"]
    providers = {
        name: app.provider(name, prices=PRICES, url=url + PROTOCOLS[name][0], api_key=KEY) for name in PROTOCOLS
    }
    client = cache(lambda name: providers[name].client(base_url=url, headers={"anthropic-version": "2023-06-01"}))

    @app.job(JOB, queue=JOB, retries=0, backoff=0.2)
    def ask_each(item, ctx):
        for name, path in PROTOCOLS.items():
            body = {"model": MODEL, "messages": [{"role": "user", "content": f"Q:{name} {item.data}"}]}
            client(name).post("".join(path), json=body).raise_for_status()


def summarise(rows, shop):
    """What the database and the provider have at the end."""
    return {
        "tasks": rows(f"SELECT id, (spent ->> 'usd')::numeric AS usd FROM fanout.task WHERE job = '{JOB}'"),
        "items": rows(
            f"""SELECT task_id, data, i.state, i.error FROM fanout.item i
                JOIN fanout.task t ON t.id = task_id WHERE job = '{JOB}'"""
        ),
        "paid": Counter(asked.prompt for asked in shop.vendor.answered),
        "left": [
            *shop.leftovers,
            *rows("SELECT id FROM fanout.request UNION ALL SELECT id FROM fanout.provider_order"),
        ],
        "batches": len(shop.batches),
    }


def violations(found):
    for item in found["items"]:
        if item.state == "succeeded":
            if (times := [found["paid"][f"Q:{name} {item.data}"] for name in PROTOCOLS]) != [1, 1]:
                yield f"the calls of {item} were paid for {times} times"
        elif "twice while it ran alone" not in (item.error or ""):
            yield f"{item} did not succeed"
    spent, bill = sum(task.usd or 0 for task in found["tasks"]), found["paid"].total() * PRICE / 2
    if spent != bill:
        yield f"economy tasks have spent {spent}, and the bill is {bill}"
    yield from (f"left behind: {each}" for each in found["left"])
