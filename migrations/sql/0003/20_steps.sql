ALTER TABLE fanout.item
    -- For each name, how often a user has had that step computed afresh, and how often the item's data was replaced.
    -- Both go into idempotency keys.
    ADD refreshed jsonb,
    ADD version integer NOT NULL DEFAULT 0;

-- When a step that is meant for the cache was stored, and for how many seconds from then it may be reused.
ALTER TABLE fanout.step ADD cached_at timestamptz, ADD cache float8;

-- The task that computed a cached value, which takes it along when it is deleted.
ALTER TABLE fanout.cache ADD task_id bigint;

-- Values from before this revision go with the newest task that could have computed them.
CREATE INDEX task_by_age ON fanout.task (job, coalesce(group_name, ''), created_at);
UPDATE fanout.cache c SET task_id = (
    SELECT id FROM fanout.task t
    WHERE t.job = c.job AND coalesce(t.group_name, '') = c.group_name AND t.created_at <= c.stored_at
        AND (t.closed_at < c.stored_at) IS NOT TRUE
    ORDER BY t.created_at DESC LIMIT 1);
DROP INDEX fanout.task_by_age;
CREATE INDEX cache_by_task ON fanout.cache (task_id);
