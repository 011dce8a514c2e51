"""The jobs under chaos, and the scripts that their items follow."""

import random
from decimal import Decimal

# Each queue has one job, of the same name.
CAPS = {"narrow": 3, "wide": 12, "open": None, "bulk": None, "timed": 2, "async": 6, "batched": 2}
ASKING = {"asking": 4, "awaiting": 4}  # These make calls through a provider, the second from async code.
CAPS |= ASKING
GROUPS = [None, None, "acme", "birch", "cedar"]
GROUP_CAPS = {"wide": 5, "async": 3}
TIMED = ("timed", "async")  # These have a short timeout, which would also bind hooks. The others have an on_finish.
SAVED = ("narrow", "wide", "batched")  # These have an on_item.
CONCURRENCY = {"scarce": 2}  # Its provider has the outages.
PER_SECOND = {"paced": 8}
PER_GROUP = {"own": 1}  # At once, for each group.
LIMITS = {"narrow": ["scarce", "paced"], "wide": ["scarce", "paced", "own"], "async": ["scarce"]}
RETRIES = 2
TIMEOUT = 0.8
BATCH = 8
CACHED_KEYS = 40
DEPTH = 2  # Of subtasks.
PRICE = Decimal("0.01")


def scripts(params, more=0):
    """The data of a task's items, and of `more` that are added. The same params always give the same scripts."""
    rng = random.Random(params["seed"])
    job, slow = params["job"], params["seconds"] is not None
    # An error or a step costs as much as dozens of instant items.
    odds = 0.04 if slow else 0.0005 if job == "bulk" else 0.002
    for position in range(params["count"] + more):
        script = {}
        if slow:
            shortest, longest = params["seconds"]
            script["sleep"] = round(shortest + (longest - shortest) * rng.random() ** 4, 3)
            if script["sleep"] < 0.2 and job in LIMITS:
                script["limit"] = rng.choice(LIMITS[job])
        if rng.random() < 3 * odds:
            script |= rng.choice([{"permanent": True}, {"later": True}, {"errors": rng.randint(1, RETRIES + 1)}])
        if job in ASKING:
            script.pop("errors", None)  # Such an error discards an answer, so here only a bad answer causes one.
            script |= {"asks": rng.randint(1, 3)} | ({"bad": rng.randint(0, 2)} if rng.random() < 0.2 else {})
        elif job != "batched":
            script |= _extras(rng, params, odds)
        elif "permanent" in script and rng.random() < 0.5:
            script["spoils"] = True
        # A run that fails takes its values out of the cache, so only items that cannot fail use it.
        if is_plain(script) and job not in (*TIMED, "batched") and rng.random() < 10 * odds:
            script["cached"] = int(CACHED_KEYS * rng.random() ** 4)
        if slow and job in TIMED and (position == 0 or ("errors" in script and rng.random() < 0.3)):
            script |= {"errors": script.get("errors", 1), "hangs": True}
        if params["steering"] == "pause_itself" and position == params["count"] // 2:
            script["pause"] = True
        if slow and params["depth"] == DEPTH and position == 1:
            script["map"] = _subtask(rng, params)
        yield script


def is_plain(script):
    return script.keys() <= {"sleep"}


def _extras(rng, params, odds):
    draw = rng.random()
    if draw < 5 * odds:
        return {"step": True}
    if draw < 7 * odds:
        return {"spend": True}
    if draw < 7.5 * odds:
        return {"step": True, "nap": 0.3}
    if draw < 8.5 * odds and params["depth"]:
        return {"step": True, "map": _subtask(rng, params)}
    return {}


def _subtask(rng, params):
    """Its params. The largest are too many to be dispatched without a manager."""
    job, count = rng.choice(["open", "wide", "async", "batched"]), rng.choice([0, 1, 3, 5] * 8 + [120])
    seconds = [0.02, 0.2] if count < 10 and params["seconds"] else None
    own = {"seed": rng.getrandbits(32), "job": job, "count": count, "seconds": seconds, "steering": None, "more": 0}
    return own | {"depth": 0 if job == "batched" else params["depth"] - 1, "linger": 0, "listed": rng.random() < 0.3}
