"""A job that runs on the last release and on this one. Each call that it pays for is a row of the table `payment`."""

import os
import time
from contextlib import closing
from functools import partial
from importlib.metadata import version

import psycopg2

from fanout_core import Fanout, Item

app = Fanout()
app.queue("paid", concurrency=8)
VERSION = version("fanout-core")


@app.job("paid", queue="paid")
def paid(item, ctx):
    """A long item pays for one step at each stage of the test, so it is still running when the upgrade begins."""
    with closing(psycopg2.connect(os.environ["FANOUT_DATABASE_URL"])) as connection:
        connection.autocommit = True
        cursor = connection.cursor()

        def value(query, *arguments):
            cursor.execute(query, arguments)
            return cursor.fetchone()[0]

        def pay(step):
            record = "INSERT INTO public.payment (key, step, version, stage) SELECT %s, %s, %s, stage FROM public.pace"
            receipt = value(f"{record} RETURNING id", item.key, step, VERSION)
            time.sleep(value("SELECT seconds FROM public.pace"))
            return receipt

        receipts = []
        for step in range(item.data["steps"]):
            while item.data["long"] and value("SELECT stage FROM public.pace") < step:
                time.sleep(0.5)
            receipts.append(ctx.step(f"call-{step}", partial(pay, step)))
        return receipts


@paid.items
def items(params):
    yield from (Item(f"long-{number}", {"long": True, "steps": params["stages"]}) for number in range(params["long"]))
    yield from (Item(f"short-{number}", {"long": False, "steps": 2}) for number in range(params["short"]))
