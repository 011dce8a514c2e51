"""The app of the HTTP suites: one job, whose items log the time at uneven intervals."""

import random
import time

from fanout_core import Context, Fanout, Item

# On both sides of the 100 ms within which notifications are merged.
GAP_SECONDS = (0.02, 0.3)

app = Fanout()


@app.job("ticker", queue="bench")
def ticker(item: Item, ctx: Context) -> None:
    for number in range(item.data):
        time.sleep(random.uniform(*GAP_SECONDS))
        ctx.log("tick", number=number, sent=time.time())
