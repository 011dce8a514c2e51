-- A limit's key is its name or, where each group has bounds of its own, its name, a slash and the group.
-- fanout.pace and fanout.spend have rows for each key, in their column limit_name.

-- A line is the calls of one process that ask for the same keys. It has a row for each of them while it has any calls.
CREATE TABLE fanout.limit_line (
    limit_key text NOT NULL,
    owner bigint NOT NULL REFERENCES fanout.process ON DELETE CASCADE,
    line bigint NOT NULL,
    in_use integer NOT NULL,
    probing integer NOT NULL,
    waiting integer NOT NULL,
    -- The cost of its next call, if it keeps a turn at this key.
    next_cost numeric,
    -- How many items of each task wait, if this is the key that they wait for.
    tasks jsonb,
    -- Lines take their turns in this order.
    since timestamptz NOT NULL,
    seen_at timestamptz NOT NULL,
    PRIMARY KEY (limit_key, owner, line)
) WITH (fillfactor = 30, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
CREATE INDEX limit_line_owner ON fanout.limit_line (owner);

ALTER TABLE fanout.pace
    -- The rate's amount at the latest grant, and cost that calls gave back and later ones have not used.
    ADD last_rate float8 NOT NULL DEFAULT 'infinity',
    ADD credit numeric NOT NULL DEFAULT 0,
    -- What the latest grant left of the unused rate that a limit with a burst had saved up.
    ADD saved numeric NOT NULL DEFAULT 0,
    -- Grants are numbered from 1. `answered` is the latest whose call the provider answered.
    ADD grants bigint NOT NULL DEFAULT 0,
    ADD answered bigint NOT NULL DEFAULT 0,
    -- The later grants whose calls met an outage error, and their messages.
    ADD failed_grants bigint[] NOT NULL DEFAULT '{}',
    ADD failed_items uuid[] NOT NULL DEFAULT '{}',
    -- Those grants, and the ones that say nothing of the provider, because their calls were cancelled or never made.
    ADD unanswered int8multirange NOT NULL DEFAULT '{}',

    -- An outage lasts until a grant after `outage_grant` is answered. It holds the limit until `patient_until`.
    ADD outage_grant bigint,
    ADD outage_since timestamptz,
    ADD outage_error text,
    ADD patient_until timestamptz,
    ADD probe_at timestamptz,
    ADD probe_gap float8,

    -- Units of cost in a second, if 429s have lowered the pace. It was last lowered after the grant `slowed_grant`.
    ADD found_rate float8,
    ADD slowed_grant bigint NOT NULL DEFAULT 0,
    ADD slowed_at timestamptz,
    ADD raised_at timestamptz,
    -- The cost that was granted and not refused since `counted_from`, and the calls and the cost that were refused.
    ADD accepted float8 NOT NULL DEFAULT 0,
    ADD counted_from timestamptz,
    ADD refused integer NOT NULL DEFAULT 0,
    ADD refused_cost float8 NOT NULL DEFAULT 0,
    ADD refused_at timestamptz,
    -- How many times in a row the first calls after a hold were refused too.
    ADD refusals integer NOT NULL DEFAULT 0;
