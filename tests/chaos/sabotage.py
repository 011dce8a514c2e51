"""Breaking Fanout on purpose, in the run's own database, to see that the checks notice."""

import re

from tests.support.postgres import query

# For each: the functions to change, what to take out of them, and what to put in its place.
SABOTAGES = {
    "token": ("%", r"\b(\w+\.)?token = (p_token\b|ANY \((p_tokens|standing)\))", "true"),
    "cap-lock": ("claim", r"PERFORM fanout\.lock_queue\(p_queue\);", ""),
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
