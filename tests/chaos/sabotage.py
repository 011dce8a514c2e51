"""Breaking Fanout on purpose, in the run's own database, to see that the checks notice."""

import re

from tests.support.postgres import query
from tests.support.vendor import PRICE

# For each: the functions to change, what to take out of them, and what to put in its place.
# Each fails a run with `--items 2000 --faults 16`, or with 3 faults where its comment has a *.
SABOTAGES = {
    # The comparison of tokens.
    "token": ("%", r"\b(\w+\.)?token (= p_token\b|= ANY \(standing\)|IN \(SELECT unnest\(p_tokens\)\))", "true"),
    # The lock on a cap, which matters only when two claims race.
    "cap-lock": ("claim", r"PERFORM fanout\.lock_queue\(p_queue\);", ""),
    # * The look at what a run has already reported.
    "ledger": ("record_spending", r"SELECT amount FROM fanout\.spending", "SELECT 0::numeric FROM fanout.spending"),
    # * The reading of a stored step.
    "steps": ("load_steps", r"own\.value::text", "CASE WHEN w.name <> 'call' THEN own.value::text END"),
    # * One in five of the messages that wake a parent.
    "wake": ("tell_parent", r"WHERE p\.id = s\.parent_id", "WHERE p.id = s.parent_id AND s.id % 5 > 0"),
    # * The handing of failures to on_item.
    "outbox": ("note_outcomes", r"AND state <> 'pending'", "AND state = 'succeeded'"),
    # * The exact count under a group's cap.
    "groups": ("next_groups", r"p_per_group - coalesce", "p_per_group + 1 - coalesce"),
    # The group in the cache's key.
    "cache": ("%_steps", r"coalesce\(t\.group_name, ''\)", "''::text"),
    # The look for keys that the task has.
    "add": ("match_by_key", r"WHERE n\.key IS NOT NULL", "WHERE n.key NOT LIKE '%1'"),
    # The forgetting of what is refreshed.
    "redo": ("forget_steps", r"task_id = p_task AND", "false AND"),
    # The reading of a stored answer.
    "answers": ("load_steps", r"\b(own|s)\.value::text", r"CASE WHEN w.name NOT LIKE 'llm%' THEN \1.value::text END"),
    # * The price of a run's second call.
    "bill": (
        "record_spending",
        r"\nBEGIN\n",
        f"\nBEGIN p_amounts := array_replace(p_amounts, {2 * PRICE}, {PRICE});\n",
    ),
}


def sabotage(url, name):
    """Returns how many functions it changed."""
    functions, pattern, replacement = SABOTAGES[name]
    definitions = query(
        url,
        "SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'fanout'::regnamespace AND proname LIKE %s",
        [functions],
    )
    changed = [re.sub(pattern, replacement, text) for (text,) in definitions if re.search(pattern, text)]
    assert changed, f"no function has the {name} where it used to be"
    for text in changed:
        query(url, text)
    return len(changed)
