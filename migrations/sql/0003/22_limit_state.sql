ALTER TABLE fanout.pace RENAME TO limit_state;
ALTER INDEX fanout.pace_pkey RENAME TO limit_state_pkey;
ALTER INDEX fanout.pace_outage_item RENAME TO limit_state_outage_item;
ALTER TABLE fanout.limit_state RENAME limit_name TO limit_key;
-- The cost that has counted against a rate or a pace.
ALTER TABLE fanout.limit_state RENAME spent TO charged;

ALTER TABLE fanout.spend RENAME TO limit_window;
ALTER INDEX fanout.spend_pkey RENAME TO limit_window_pkey;
ALTER TABLE fanout.limit_window RENAME limit_name TO limit_key;
ALTER TABLE fanout.limit_window RENAME spent_before TO charged_before;

ALTER TABLE fanout.limit_state
    ADD granted_cost float8 NOT NULL DEFAULT 0,
    -- Calls up to this one began before an operator reopened the limit, so their failures are ignored.
    ADD reopened_after bigint NOT NULL DEFAULT 0,
    -- Reports of calls that no worker has learned from yet, and what workers remember of the earlier ones.
    ADD reports jsonb NOT NULL DEFAULT '[]',
    ADD memory jsonb,
    ADD version bigint NOT NULL DEFAULT 0;
UPDATE fanout.limit_state SET memory = jsonb_build_object('outage', jsonb_build_object('after', outage_grant, 'failing', true))
WHERE outage_grant IS NOT NULL;
ALTER TABLE fanout.limit_state
    DROP failed_grants, DROP failed_items, DROP unanswered, DROP outage_grant, DROP slowed_grant, DROP slowed_at, DROP raised_at,
    DROP accepted, DROP counted_from, DROP refused, DROP refused_cost, DROP refused_at, DROP refusals;

-- The unused permits of a line that has a room, in which calls start without asking. Null if it has none.
ALTER TABLE fanout.limit_line ADD spare integer;
