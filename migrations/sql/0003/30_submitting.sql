ALTER TABLE fanout.task
    -- A schedule made it.
    ADD scheduled boolean NOT NULL DEFAULT false,
    -- Whether it was submitted with no items, for its job to list them. Null if an earlier revision stored it.
    ADD lists boolean,
    -- The budget of its latest submission that had one. Repeating that submission leaves a later budget alone.
    ADD submitted_budget jsonb,
    -- Its sample has ended, and nobody has resumed it since.
    ADD sampled boolean NOT NULL DEFAULT false,
    -- The state and the error in which it was last stopped. It closes so again while it has cancelled items.
    ADD stopped_as text,
    ADD stop_error text,
    -- What listing again does about a known key with other data: 'refuse', 'replace' or 'keep'.
    ADD relist_changed text NOT NULL DEFAULT 'keep';

UPDATE fanout.task t SET scheduled = true FROM fanout.schedule s WHERE t.job = s.job AND starts_with(t.key, s.name || '@');
UPDATE fanout.task SET submitted_budget = budget WHERE budget IS NOT NULL;
UPDATE fanout.task SET stopped_as = state, stop_error = error WHERE state IN ('failed', 'cancelled') AND cancelled > 0;
UPDATE fanout.task SET sampled = true
WHERE first_sample IS NOT NULL AND sample IS NULL AND (paused_by = 'sample' OR (
    succeeded + failed <= first_sample AND (state IN ('paused', 'cancelling') OR cancelled > 0 OR NOT frozen)));

-- Each group has its own keys. A tick makes one task, even while workers disagree about its schedule's group.
DROP INDEX fanout.task_key;
CREATE UNIQUE INDEX task_key ON fanout.task (job, key, coalesce(group_name, '')) WHERE key IS NOT NULL;
CREATE UNIQUE INDEX task_tick ON fanout.task (job, key) WHERE scheduled;

-- The result that a redo took back, until the item succeeds again.
ALTER TABLE fanout.item ADD previous_result json;

-- The item that has this key with other data.
ALTER TABLE fanout.incoming ADD position integer;

-- The SHA-256 of its content, in hexadecimal. Null for a file of an earlier revision, until it is first compared.
ALTER TABLE fanout.upload_file ADD digest text;
