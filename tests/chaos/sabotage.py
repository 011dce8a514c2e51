"""Breaking Fanout on purpose, in the run's own database, to see that the checks notice."""

import re

from tests.support.postgres import query

# For each: the functions to change, what to take out of them, and what to put in its place.
SABOTAGES = {
    "token": ("%", r"\b(\w+\.)?token (= p_token\b|= ANY \(standing\)|IN \(SELECT unnest\(p_tokens\)\))", "true"),
    "cap-lock": ("claim", r"PERFORM fanout\.lock_queue\(p_queue\);", ""),
    "ledger": ("record_spending", r"SELECT amount FROM fanout\.spending", "SELECT 0::numeric FROM fanout.spending"),
    "steps": ("load_steps", r"own\.value::text", "CASE WHEN w.name <> 'call' THEN own.value::text END"),
    "wake": ("tell_parent", r"WHERE p\.id = s\.parent_id", "WHERE p.id = s.parent_id AND s.id % 5 > 0"),
    "outbox": ("note_outcomes", r"AND state <> 'pending'", "AND state = 'succeeded'"),
}


def sabotage(url, name):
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
