-- Finding items by their keys. A key is either its item's position or in the index item_key.

-- The expression of that index. No other index can serve a condition on it, whatever the statistics say.
CREATE OR REPLACE FUNCTION fanout.key_code(task bigint, key text) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$ SELECT (task << 32) | (hashtext(key) & 4294967295) $$;

-- No row if the task has no such key. It returns a set so that it is planned as a part of its caller's statement.
CREATE OR REPLACE FUNCTION fanout.position_of(p_task bigint, p_key text) RETURNS TABLE ("position" integer)
LANGUAGE sql STABLE AS $$
    SELECT i.position FROM fanout.item i
    WHERE i.task_id = p_task AND i.position = CASE WHEN p_key COLLATE "C" ~ '^[0-9]{1,9}$' THEN p_key::integer END AND i.key = p_key
    UNION ALL
    SELECT i.position FROM fanout.item i
    WHERE fanout.key_code(i.task_id, i.key) = fanout.key_code(p_task, p_key) AND i.key <> i.position::text
        AND (i.task_id = p_task AND i.key = p_key) IS TRUE
    LIMIT 1
$$;

-- Where the keys of incoming items that have none begin: at their position, or higher if keys have already passed that.
-- Only a task whose keys are not all positions is read through.
CREATE OR REPLACE FUNCTION fanout.first_free_key(t fanout.task) RETURNS numeric
LANGUAGE plpgsql STABLE AS $$
DECLARE
    has_keys boolean := (
        SELECT min(fanout.key_code(task_id, key)) <= (t.id << 32) | 4294967295 FROM fanout.item
        WHERE fanout.key_code(task_id, key) >= t.id << 32 AND key <> position::text);
BEGIN
    RETURN (
        SELECT greatest(t.total, max(key::numeric) + 1)
        FROM (SELECT key FROM fanout.incoming UNION ALL SELECT key FROM fanout.item WHERE has_keys AND task_id = t.id) k
        WHERE key COLLATE "C" ~ '^[0-9]+$' AND length(key) < 1000);
END $$;
